models:
  tiny:
    onnx: tiny.onnx
    precision: fp16
    dims: {n: [1, 2, 4]}
    files: [labels.txt]
    verify: {inputs: samples.npz, atol: 0.02}
  wide:
    onnx: wide.onnx
    dims: {n: [1, 2, 4]}
  tuned:
    onnx: relu.onnx
    dims: {n: [1, 2, 4]}
    tune: true
  quantised:
    onnx: layers.onnx
    precision: int8
    calibration: calibration.npz
    dims: {n: [1, 2, 4]}
  withdrawn:
    onnx: relu.onnx
    dims: {n: [1, 3, 5]}
  overflowing:
    onnx: overflowing.onnx
    precision: fp16
    analyze: false
    dims: {n: [1, 2, 4]}
targets:
  l4: {runtime: tensorrt, gpu: L4, version: "10.16.1.11"}
