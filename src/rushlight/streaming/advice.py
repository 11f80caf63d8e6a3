"""Says why a call that no rule took cannot be streamed, and what to write in its place."""

from torch.fx import Node

from rushlight.graph.operators import calls_custom_operator, is_random, name_of, regions_of
from rushlight.streaming.chunks import Chunk, Chunks, whole_shape
from rushlight.streaming.frames import is_elementwise
from rushlight.streaming.stream_editor import StreamEditor, Unstreamable, names

_FIXES = {
    "sum mean var std var_mean std_mean linalg_vector_norm norm prod logsumexp": (
        "Use the frames so far, as in x.cumsum(-1) / torch.arange(1, length + 1), or a window of "
        "them, as F.avg_pool1d does."
    ),
    "amax amin max min argmax argmin any all median adaptive_max_pool{}d": (
        "Use the frames so far, as x.cummax(-1).values does, or a window of them, as "
        "F.max_pool1d does."
    ),
    "layer_norm native_layer_norm rms_norm group_norm native_group_norm instance_norm batch_norm": (
        "Normalise each frame over its channels, or use a batch norm in eval mode."
    ),
    "softmax _softmax log_softmax _log_softmax": (
        "Take it over another axis, or over a window of frames from unfold."
    ),
    "index index_select gather": (
        "Take windows with unfold, repeat frames with repeat_interleave, or skip them with a "
        "slice such as x[..., ::2]."
    ),
    "select unbind select_scatter index_put": (
        "Work on all frames at once, with slices such as x[..., 1:]. For the last frame, return "
        "them all: each call then gives the latest."
    ),
    "linear addmm mm bmm baddbmm matmul einsum": (
        "Mix a window of frames with a convolution. For attention, call "
        "F.scaled_dot_product_attention with a mask that allows a window."
    ),
    "roll slice_scatter": "To shift it, pad at one end and crop at the other: F.pad(x, (1, -1)).",
    "fft_fft fft_rfft fft_ifft fft_irfft": "Transform a window at a time, with torch.stft.",
    "index_add scatter_add unfold_backward": "Overlap and add frames with F.fold or torch.istft.",
    "as_strided": "Take windows with x.unfold(axis, size, step).",
    "repeat tile": "To repeat each frame, use repeat_interleave.",
}
_FIX_BY_NAME = {name: fix for text, fix in _FIXES.items() for name in names(text)}
_CUT_THE_MODEL = "Stream the layers before it, and run the rest on the frames that they give."


def merged_time(editor: StreamEditor, x: Chunk) -> Unstreamable:
    return editor.refuse(
        "it merges the axis of time into an earlier one, so later frames would come between "
        "earlier ones",
        "Put time first, as in x.transpose(1, 2).flatten(1), or split the axes again afterwards.",
        x.merged_by,
    )


def one_length(editor: StreamEditor, node: Node, operand: Node) -> Unstreamable:
    return editor.refuse(
        f"`{operand.name}` differs from frame to frame, and so fits only one length of sequence",
        "Compute it from torch.arange(x.shape[axis]), or pass it as an input that has the axis of "
        "time.",
        node,
    )


def refusal_of(editor: StreamEditor, node: Node, chunks: Chunks) -> Unstreamable:
    timed = {each: chunks[each] for each in node.all_input_nodes if each in chunks}
    if regions_of(node):
        return editor.refuse(
            "it is a branch or a loop that reads the sequence",
            "Choose frame by frame with torch.where. For a recurrence, use nn.GRU, nn.LSTM or "
            "cumsum, or write the model for one chunk and compile it as it is.",
            node,
        )
    if is_random(node):
        return editor.refuse(
            "it draws random numbers for the whole sequence",
            "Pass the noise as an input that has the axis of time.",
            node,
        )
    if merged := [x for x in timed.values() if x.outer > 1]:
        return merged_time(editor, merged[0])
    paces = {(x.frames, whole_shape(each)[x.axis]) for each, x in timed.items()}
    if is_elementwise(node) or len(paces) > 1:
        return editor.refuse(
            "its operands have time on different axes, or at different rates, so it works across "
            "time",
            "Check `axis` for each input. To compare each frame with earlier ones, take a window "
            "of them with unfold.",
            node,
        )
    reason = "it works across time, so it needs the whole sequence"
    if calls_custom_operator(node):
        reason = "it is a custom operator that does not act on each frame alone"
    return editor.refuse(reason, _FIX_BY_NAME.get(name_of(node), _CUT_THE_MODEL), node)
