"""Makes score.onnx from step.onnx, with the signature that sherpa-onnx takes for rescoring."""

from typing import Any

import numpy as np
import onnx

SCORING = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
score (int64[N, L] x, int64[N] x_lens) => (float[N] nll)
<int64 end = {{{end_id}}}, int64 zero = {{0}}, int64 one = {{1}},
 int64[1] time_axis = {{0}}, int64[1] class_axis = {{1}},
 int64[4] in_front = {{1, 0, 0, 0}}, int64[4] behind = {{0, 0, 1, 0}}, float nothing = {{0}}>
{{
    batch_size = Shape(x_lens)
    by_time = Transpose(x)
    padded = Pad(by_time, behind, end)
    length = Shape <end = 1> (padded)
    steps = Squeeze(length)
    times = Range(zero, steps, one)
    time = Unsqueeze(times, class_axis)
    is_word = Less(time, x_lens)
    is_scored = LessOrEqual(time, x_lens)
    targets = Where(is_word, padded, end)
    shifted = Pad(targets, in_front, end)
    inputs = Slice(shifted, time_axis, length)
    {starts}
    {last}picked = Scan <num_scan_inputs = 2, body = step () => () {{}}> ({first}inputs, targets)
    scored = Where(is_scored, picked, nothing)
    total = ReduceSum <keepdims = 0> (scored, time_axis)
    nll = Neg(total)
}}
"""
START = """
    sizes_{n} = Constant <value_ints = {sizes}> ()
    shape_{n} = Concat <axis = 0> (batch_size, sizes_{n})
    start_{n} = ConstantOfShape <value = {type}[1] {{{value}}}> (shape_{n})
"""
PICKING = """
pick (int64[batch] target) => (float[batch] target_log_prob)
{
    target_column = Unsqueeze(target, class_axis)
    chosen_column = GatherElements <axis = 1> (step_log_probs, target_column)
    target_log_prob = Squeeze(chosen_column, class_axis)
}
"""


def scoring_model(step: Any, start: list[np.ndarray], end_id: int) -> Any:
    """`start` is the state of one row. Each of its tensors holds a single value."""
    types = {"float32": "float", "int64": "int64"}
    starts = [
        START.format(n=n, sizes=list(x.shape[1:]), type=types[x.dtype.name], value=x.max()) for n, x in enumerate(start)
    ]
    first, last = ("".join(f"{name}_{n}, " for n in range(len(start))) for name in ("start", "last"))
    opset = next(entry.version for entry in step.opset_import if not entry.domain)
    model = onnx.parser.parse_model(
        SCORING.format(
            ir_version=step.ir_version, opset=opset, end_id=end_id, starts="".join(starts), first=first, last=last
        )
    )
    model.opset_import.extend(entry for entry in step.opset_import if entry.domain)

    inner, picking = onnx.compose.add_prefix_graph(step.graph, "step_"), onnx.parser.parse_graph(PICKING)
    inputs, outputs = [*inner.input[1:], inner.input[0], *picking.input], [*inner.output[1:], *picking.output]
    body = onnx.helper.make_graph([*inner.node, *picking.node], "step", inputs, outputs, inner.initializer)
    scan = next(node for node in model.graph.node if node.op_type == "Scan")
    next(attribute for attribute in scan.attribute if attribute.name == "body").g.CopyFrom(body)
    return model
