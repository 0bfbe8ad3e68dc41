version: 1
activations: int8
weights: int8
target: reference
rules:
- {match: conv, quantize: true, weights: int4, per_channel_conv: true, headroom: 1.5}
- {match: head, activations: int16, per_channel_dense: false, output_range: [-4.0, 4.0]}
- {match: after, outside: true}
per_channel_dense: true
fixed_output_ranges: true
range_estimator: ema
recurrent_lowering: auto
allow_float: false
training_inputs: [labels]
per_channel_conv: true
input_ranges: {samples: [0.0, 255.0]}
