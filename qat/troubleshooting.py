"""Which entry of docs/troubleshooting.md explains a message.

A message is known by its words, so the code that raises it need not name the entry. A test reads
every message in the source, and fails if one leads nowhere.
"""

import re

PAGE = "docs/troubleshooting.md"

# Each entry's anchor, with patterns for the messages that it explains.
ENTRIES = {
    "the-pytorch-release-is-not-supported": (
        "^exact-qat (needs PyTorch|is tested with PyTorch|relies on a private PyTorch)",
    ),
    "a-package-is-missing": (
        "^running target ",
        "^estimating cycles needs Vela",
        " has no runtime. It needs",
        " needs safetensors",
    ),
    "triton-cannot-run": ("^Triton cannot run", "^QAT_FAST_PATHS="),
    "an-argument-is-of-the-wrong-kind": (
        "^expected a (tensor|torch.nn.Module)",
        "^the second argument is",
        "^config must be a qat.Config",
        " takes its Config by keyword",
        "^(writer|step|batches|results) must be",
        "^batches is None",
        " must be (a path|a number or text), not",
        "^(max_bytes|min_snr_db|snr_db) must be a number",
        "^python= is the path",
        "^(outputs|signatures) must list",
        "^frames_per_call is a whole number",
    ),
    "a-setting-is-not-valid": (
        r"^(?!QAT_FAST_PATHS|min_runtime_version)\w+=.* is not supported",
        "^a rule matches a name glob",
        "^headroom must be",
        r"^\w+ must be a (list of \w+|positive number, or None), not",
        "^proj_clip needs a projection",
    ),
    "a-name-matches-nothing": ("^unknown ", " matches nothing: "),
    "a-yaml-file-is-refused": (
        " is not valid YAML",
        " which is too many for settings",
        " is nested over ",
        "^the aliases in ",
        " It must hold lines of the form",
        "^rules must be a list of mappings",
        "^match was read as",
        " cannot be saved. Match by name",
    ),
    "a-path-cannot-be-read-or-written": ("^cannot (read|write) ",),
    "the-model-is-not-prepared-or-is-prepared-twice": (
        "^the model is not prepared",
        " is already prepared",
        " of a prepared model. Pass the whole model",
        "^the model's forward was replaced",
    ),
    "a-module-has-a-config-of-its-own": (" was made with another Config",),
    "the-forward-pass-fails": ("^forward fails ",),
    "the-model-cannot-be-quantized": (
        "^cannot quantize the model",
        " is not covered yet",
        " a mask or an index cannot be followed",
    ),
    "a-value-cannot-be-followed": (
        " reads a tensor's value with",
        " is TorchScript, whose ops",
        "^no result of forward can be traced",
        "^the model's constants changed",
        " is a NumPy array, whose values",
        "^a hook on the model itself",
        " that is applied to a power has turned negative",
    ),
    "the-results-cannot-be-exported": (
        "^forward returns a ",
        "^every result of forward depends on the labels",
    ),
    "a-part-cannot-be-outside-the-file": (
        " cannot be outside the file",
        " leaves the file as a complex tensor",
        "^no layer is left inside the file",
    ),
    "a-range-cannot-be-fixed": (
        " must be two finite numbers",
        " must include zero",
        "^input_ranges (must map|names)",
        " is given two ranges",
        " that could have an output_range",
        " cannot be given (a|the) range",
    ),
    "the-model-has-seen-no-data": (
        "has seen no data",
        "^the model has not been called",
        "^nothing is logged until",
        "^batches is empty",
    ),
    "replays-of-a-cuda-graph-miss-a-range": (
        " is reached only by eval",
        "^the ranges have moved in memory",
    ),
    "nan-or-infinity": (" (holds?|held) NaN or infinity", "^the loss is not finite"),
    "a-layer-loses-the-signal": (" loses the signal ",),
    "the-path-through-forward-changes": (
        "^forward took two different paths",
        "^forward does not take the path",
        "^cannot tell which call of",
        r"^train\(\) skips a ",
        "^a checkpointed region reads",
    ),
    "a-submodule-is-called-directly": (
        " was called before the model as a whole",
        " A direct call uses the ranges",
        "^a direct call of ",
    ),
    "learned-scales": (
        "^range_estimator=.* needs example_inputs",
        "^the checkpoint has (a )?learned scale",
        " is not learned, since",
        "^the learned scales are not being trained",
        "^learned scales cannot be sharded",
    ),
    "several-processes": (
        "^nn.DataParallel cannot run",
        "^ranges are not shared",
        "ranks would each choose otherwise",
        "^each process needs a GPU",
        "^cannot join the other processes",
        " has fewer training items than",
    ),
    "a-checkpoint-does-not-fit": (
        "^the checkpoint (was saved with another Config|is of a tuned model)",
        " of the checkpoint's ranges, such as",
        "^the checkpoint's entry ",
        "^the checkpoint has quantizer state, but no",
    ),
    "a-newer-release-wrote-it": (", and this release reads ",),
    "a-bound-is-out-of-reach": (
        "^search needs a bound",
        "^the smallest file, with",
        "^the best choice",
        "^no output is a float tensor with any signal",
    ),
    "an-export-option-does-not-apply": (
        "^a C array is for",
        "^time_axis and frames_per_call are for",
        "^internal_states (is for|needs)",
        ", which uint8 cannot hold",
        "^outputs has .* twice",
        "^the file has another ",
        "^dynamic_batch=True is prevented",
    ),
    "labels-or-normalization-do-not-fit": (
        "^labels must be a list of names",
        " labels must fit the last axis",
        "^normalization (must be|has) ",
        "^Android's tools pass raw pixels",
    ),
    "a-part-cannot-be-a-signature": (
        " cannot be a signature",
        "^a signature (must run once|needs both)",
        " has no signatures. Export",
        "^labels and normalization are for a file without",
        "^outputs= chooses among",
        "^a streaming file has one signature",
        " does not run as in the signature",
    ),
    "the-model-cannot-stream": (
        " cannot stream",
        " Export it without streaming",
        "^the model (leaves in doubt which axis|loops over another axis|carries its own states)",
        "^time_axis=.* is no axis of",
        "^frames_per_call=.* does not suit",
    ),
    "a-state-cannot-be-carried": (
        "^a state is kept between calls",
        " is empty, forward computes something other",
        " does not come back (in the type|at the scale)",
    ),
    "the-target-cannot-hold-the-file": (
        ": the runtime's .* needs ",
        ": a tensor in the file needs",
        " Give the layer other types, or choose another target",
        ", rounding float to int16 depends on the processor",
        " and a flatbuffer holds",
        "^min_runtime_version=",
    ),
    "the-file-is-not-exact": (" differs from eval", " should be exact on "),
    "a-runtime-fails": (
        "^nothing was written, because (?!the file differs)",
        r" cannot \w+ the file(:| in any arena)",
        "^cannot (start a process|run Vela)",
        " is not a Python with NumPy",
        "^this release of (tflite-micro|Vela)",
        "^no runtime could take",
    ),
    "the-file-is-damaged-or-foreign": (
        " is (truncated or )?damaged[:,]",
        " is not a TFLite file",
        " holds no array as qat.export writes it",
        "^a WHILE must call subgraphs",
        ", (which cannot|and only integer ops can) be run",
        "^the executor has no ",
        " must be read once, and then assigned once",
        " and bench takes files under",
        "^no value can be made up for",
    ),
    "the-batches-do-not-fit-the-file": (
        " at the shapes to be verified",
        "^a call takes .* frames",
        " does not follow the batch axis",
        "^a streaming file is verified from zero states",
        "^a 16-bit model rounds",
    ),
    "a-recipe-is-refused": (
        " names no .* Add a line such as",
        "^(batch_size|seed) must be",
        r"^qat\.(delay_epochs|distillation|tune_snr_db) ",
        " is not of the form key=value",
        "^cannot (set|import|use device) ",
        r" must (be text|be true or false|be [\w ]+, zero or more|hold keys and values), not",
        " is not an import path",
        " must return a torch.nn.Module",
        " has no parameters to train",
        r"^\w+ do not fit ",
    ),
    "a-data-folder-is-refused": (
        "^this recipe needs --data",
        "^the digits come with scikit-learn",
        "^the data folder ",
        " holds (neither|no samples)",
        " must hold ASCII text",
        " is too short for pieces",
        " images, and .* labels",
        " is not a whole IDX file",
        " is not named {digit}",
        " has no recordings for",
        " of its samples are missing",
        " is sampled at ",
    ),
    "the-items-of-a-data-set-are-refused": (
        r"^item \w+ of the \w+ split",
        "^each item of the datasets",
        "^each .* must be a number or an array",
        "^a label with a value per class",
        "^the label (has shape|is) ",
        " must return (a dict with 'train'|logits)",
        " fails on a batch of ",
    ),
}


def entry_for(message: str) -> str | None:
    """The entry whose pattern matches earliest, since a message may go on to quote another."""
    starts = {
        entry: found.start()
        for entry, patterns in ENTRIES.items()
        if (found := re.search("|".join(patterns), message))
    }
    return min(starts, key=starts.__getitem__, default=None)


def see(entry: str | None) -> str:
    """The sentence that leads to an entry, or else to the page."""
    return f"See exact-qat's {PAGE}{f'#{entry}' if entry else ''}"
