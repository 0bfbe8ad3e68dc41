"""The quantizer state that Transformers' `from_pretrained` leaves behind.

It builds a float model, which has no place for the entries that `save_pretrained` wrote. The model
remembers its folder, so `prepare` reads them from there.
"""

import json
from pathlib import Path

from torch import Tensor, nn

from qat.errors import QatError
from qat.model import checkpoint


def saved_state(model: nn.Module) -> checkpoint.Stored | None:
    """None unless the model was loaded from a folder that holds a prepared model of its class."""
    is_pretrained = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    if not (is_pretrained and (folder := str(model.name_or_path))):
        return None
    if type(model).__name__ not in (getattr(model.config, "architectures", None) or ()):
        return None
    entries = _read_entries(Path(folder))
    return checkpoint.decode(entries) if entries else None


def _read_entries(folder: Path) -> dict[str, Tensor]:
    try:
        from safetensors import safe_open
    except ImportError as error:
        raise QatError(
            f"reading the ranges in {folder} needs safetensors. Install it with: "
            "pip install safetensors"
        ) from error

    names, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if not (folder / "model.safetensors").is_file():
        names = (
            set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()
        )
    entries = {}
    for name in sorted(names):
        with safe_open(folder / name, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                if key.startswith(checkpoint.PREFIX):
                    entries[key.removeprefix(checkpoint.PREFIX)] = file.get_tensor(key)
    return entries
