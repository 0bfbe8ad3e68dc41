"""The integer graph: its operators, builder, executor, layout pass, writer and reader."""
