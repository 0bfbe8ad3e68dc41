"""The ways to run a call site: observe, fake-quantize, compute in integers, or export."""
