"""Import this before Keras."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"
# TensorFlow would take a GPU by itself, and this target declares the CPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
