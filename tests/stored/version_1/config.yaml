version: 1
activations: int8
weights: int8
target: reference
rules:
- {match: conv, quantize: true, weights: int4}
- {match: head, activations: int16, per_channel_dense: false}
per_channel_dense: true
fixed_output_ranges: true
range_estimator: learned
recurrent_lowering: auto
allow_float: false
training_inputs: [labels]
