"""GPU names and TensorRT versions, as drivers, package managers and people write them."""

from itertools import combinations

import pytest

from farm.compat.gpus import cc_of, default_arch, gpu_model, same_gpu
from farm.compat.versions import clean_version
from farm.errors import BadInput

SPELLINGS = [
    ("A100", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe"),
    ("A100 MIG 1g.5gb", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-mig-1g-5gb"),
    ("A100 MIG 3g.20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb"),
    ("H100", "NVIDIA H100 80GB HBM3"),
    ("H100 PCIe", "NVIDIA H100 PCIe"),
    ("H100 MIG 1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"),
    ("T4", "Tesla T4"),
    ("T4-16Q", "GRID T4-16Q", "t4 16q"),
    ("T4-4Q", "GRID T4-4Q"),
    ("A10", "NVIDIA A10"),
    ("A10-24Q", "NVIDIA A10-24Q"),
    ("A100-1-5C", "GRID A100-1-5C"),
    ("RTX 4000 Ada", "NVIDIA RTX 4000 Ada Generation", "rtx4000ada"),
    ("RTX 4000 SFF Ada", "NVIDIA RTX 4000 SFF Ada Generation"),
    ("RTX 4000", "Quadro RTX 4000"),
    ("RTX PRO 4000", "NVIDIA RTX PRO 4000 Blackwell"),
    ("RTX A2000", "NVIDIA RTX A2000 12GB", "RTXA2000"),
    ("A800", "NVIDIA A800-SXM4-80GB", "NVIDIA A800 80GB PCIe"),
    ("H800", "NVIDIA H800"),
    ("H800 PCIe", "NVIDIA H800 PCIe"),
    ("H100 NVL", "NVIDIA H100 NVL"),
    ("V100", "Tesla V100-PCIE-32GB"),
    ("V100S", "Tesla V100S-PCIE-32GB"),
    ("A100-1-5CME", "GRID A100-1-5CME"),
    ("H100-1-10CME", "NVIDIA H100-1-10CME", "NVIDIA H100XM-1-10CME"),
    ("A100 MIG 1c.3g.20gb", "NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb"),
    ("A100 MIG 1c.7g.40gb", "a100-mig-1c-7g-40gb"),
    ("A100-80C", "GRID A100D-80C", "GRID A100DX-80C"),
    ("A100-40C", "GRID A100X-40C"),
    ("H100-80C", "NVIDIA H100XM-80C"),
    ("H100-94C", "H100 NVL-94C", "NVIDIA H100L-94C"),
    ("L40-48Q", "NVIDIA L40-48Q"),
    ("L40S-48Q", "NVIDIA L40S-48Q"),
    ("RTX 4070 Ti", "NVIDIA GeForce RTX 4070 Ti", "4070ti"),
    ("RTX 4070", "NVIDIA GeForce RTX 4070"),
]


def test_spellings_of_one_model_match_each_other_and_no_other_model():
    names = [(model, name) for model, group in enumerate(SPELLINGS) for name in group]
    names += [(model, gpu_model(name)) for model, name in names]
    wrong = [(a, b) for (one, a), (other, b) in combinations(names, 2) if same_gpu(a, b) != (one == other)]
    assert wrong == []


def test_a_slice_has_the_compute_capability_of_its_card():
    names = ("GRID T4-16Q", "NVIDIA A10-4Q", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "Quadro RTX 4000")
    assert list(map(cc_of, names)) == ["7.5", "8.6", "9.0", None]


def test_names_outside_the_table_keep_the_spelling_that_build_keys_have():
    assert gpu_model("NVIDIA RTX 4000 Ada Generation") == "RTX 4000 ADA GENERATION"
    assert gpu_model("GRID T4-16Q") == "GRID T4 16Q"


def test_gpus_that_come_with_an_arm_cpu():
    on_arm = [("Orin", None), (None, "8.7"), ("NVIDIA GH200 480GB", "9.0"), ("GB10", None), (None, "12.1")]
    assert {default_arch(*each) for each in on_arm} == {"aarch64"}
    assert {default_arch(*each) for each in [("H100", None), (None, "9.0"), (None, None)]} == {"x86_64"}


@pytest.mark.parametrize(
    ("typed", "version"),
    [
        ("10.16.1.11-1+cuda13.0", "10.16.1.11"),
        ("8.5.2-1+cuda11.4", "8.5.2"),
        ("10.3.0.26-1.cuda12.5", "10.3.0.26"),
        ("10.13.3.9.post1", "10.13.3.9"),
        ("v10.16.*", "10.16"),
        ("v101601", "10.16.1"),
        ("8601", "8.6.1"),
        ("[TensorRT v100300]", "10.3.0"),
        ("TensorRT.trtexec [TensorRT v101601] [b11]", "10.16.1.11"),
        ("TensorRT version: 10.16.1", "10.16.1"),
        ("11", "11"),
    ],
)
def test_versions_as_people_find_them(typed, version):
    assert clean_version(typed) == version


@pytest.mark.parametrize("tag", ["25.03", "25.3", "r24.12", "25.10-py3", "nvcr.io/nvidia/tensorrt:25.03-py3"])
def test_a_container_tag_is_refused_as_what_it_is(tag):
    with pytest.raises(BadInput, match="tag of an NVIDIA container"):
        clean_version(tag)
