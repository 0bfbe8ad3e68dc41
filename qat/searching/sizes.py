"""Each module's share of a file's bytes."""

import re
from collections import defaultdict

from qat.execute.lowered import Lowered

_LAST_PART = re.compile(r"[./_]?[^./_]*$")


def bytes_by_module(lowered: Lowered, total: int) -> dict[str, float]:
    """A tensor's name starts with its layer's. What is not data is split evenly among them."""
    paths = {node.name: node.traced[0].path for node in lowered.plan.nodes if node.traced}
    nodes = lowered.graph.walk()
    tensors = dict.fromkeys(t for n in nodes for t in (*n.inputs, *n.outputs, *n.intermediates))
    sizes, stored = {}, set[bytes]()
    for tensor in tensors:
        content = tensor.content()
        scales = tensor.quantization.scales if tensor.quantization else ()
        sizes[tensor] = (0 if content in stored else len(content)) + 4 * len(scales)
        stored.add(content)  # the file holds equal constants once
    overhead = (total - sum(sizes.values())) / max(len(sizes), 1)
    found = defaultdict[str, float](float)
    for tensor, size in sizes.items():
        name = tensor.name
        while name and name not in paths:
            name = _LAST_PART.sub("", name, count=1)
        if name:
            found[paths[name]] += size + overhead
    return found
