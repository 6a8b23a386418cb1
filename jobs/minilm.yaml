models:
  minilm:
    onnx: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    precision: [fp16, fp32]  # the preferred one first
    dims:                    # [min, opt, max]
      batch_size: [1, 8, 32]
      sequence_length: [1, 128, 256]
    # hot: [{batch_size: 1, sequence_length: 128}]  # shapes that get faster profiles of their own
    # tune: true             # with a GPU of the target at hand, publish the fastest of several builds

targets:
  desktop: {runtime: tensorrt-rtx, cc: [8.6, 8.9, 12.0]}  # RTX 30, 40 and 50; built with no GPU
