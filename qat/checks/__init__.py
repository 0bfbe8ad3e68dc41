"""Whether a model keeps its signal, judged on real rows. `calibrate` and `export` both ask."""
