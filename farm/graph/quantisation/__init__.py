"""int8 and fp8 from an fp32 graph: the calibration data, and the choice of layers and scales."""
