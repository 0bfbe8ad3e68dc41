"""CMSIS-NN, the kernels that TensorFlow Lite Micro runs on most Cortex-M devices."""
