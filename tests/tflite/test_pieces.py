import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema

from qat.targets import TARGETS
from qat.tflite.pieces import Cutter, with_first_subgraph
from qat.tflite.reader import parse
from qat.tflite.runtime import open_on
from tests.helpers import calibrated, exported, images, small_cnn

REFERENCE = TARGETS["reference"]


def edited(content, edit):
    """As another program would write it, with no checksum."""
    model, builder = schema.ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    edit(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def levels(tensor):
    return torch.randint(-128, 128, tensor.shape, dtype=torch.int8)


def test_one_operator_after_another_gives_the_files_result():
    stored = parse(exported(calibrated(small_cnn(), images())))
    main, cutter = stored.subgraphs[0], Cutter(stored, 0)
    values = {main.inputs[0]: (x := levels(main.inputs[0]))}
    for position, operator in enumerate(main.operators):
        read = [tensor for tensor in operator.inputs if tensor in values]
        shapes = {main.tensors.index(tensor): tensor.shape for tensor in read}
        piece = cutter.cut([position], shapes, [main.tensors.index(operator.outputs[0])])
        assert len(piece) < len(stored.content)
        (values[operator.outputs[0]],) = open_on(REFERENCE, piece)([values[t] for t in read])
    assert torch.equal(values[main.outputs[0]], open_on(REFERENCE, stored.content)([x])[0])


def test_a_signature_in_first_place_gives_its_own_result():
    stored = parse(exported(calibrated(small_cnn(), images()), signatures=["3", "5"]))
    signature, whole = stored.signatures["5"], open_on(REFERENCE, stored.content)
    inputs = list(map(levels, signature.inputs.values()))
    whole.select("5", list(signature.inputs), list(signature.outputs))
    alone = open_on(REFERENCE, with_first_subgraph(stored, signature.subgraph))
    assert signature.subgraph == 1
    assert torch.equal(alone(inputs)[0], whole(inputs)[0])
