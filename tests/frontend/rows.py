"""One row for each way of calling an operator: a function, and the tensors that it takes.

The rows of a family are compiled together, and a failure names the line of its row.
"""

from math import inf, nan

import torch
import torch.nn.functional as F

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def f(*shape):
    return torch.randn(shape, generator=_generator)


def i(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=_generator)


def mask(*shape):
    return f(*shape) > 0


def z(x):
    return torch.view_as_complex(x)


t = torch.tensor
EDGES = t([nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 30.0, -30.0])
FINITE = EDGES[3:]
BYTES = t([0, 1, 127, 200, 255], dtype=torch.uint8)
SIGNED = t([7, -7, 6, -1, 0])

ROWS = {}

ROWS["arithmetic"] = [
    (lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, x * y, x / y), f(2, 3), f(3)),
    (lambda a, b: (a + b, a * b, a & b, a | b, a ^ b, ~a, a > b), mask(6), mask(6)),
    (lambda u, n: (u + n, u * 3, u - 1, -u, u / 2, u > n, u == 200, u >> 1, u << 2), BYTES, SIGNED),
    (lambda u, n, x: (u + n, u < n, u * x, u < x, u < 127.5), BYTES, t(3), t(1.5)),
    (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
        SIGNED,
        t([[2], [-3]]),
    ),
    (lambda x, y: (x // y, x % y, x.fmod(y)), t([1.0, -1.0, 5.5, 0.0]), t([[0.1], [-2.0], [0.0]])),
    (lambda x: [x**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)], f(8).abs()),
    (
        lambda a, b: (a**b, a**3, 2 ** b.abs()),
        t([[2], [-1], [1], [-3], [0]]),
        t([0, 1, 5, -1, -2, 33]),
    ),
    (lambda x: (x.sign(), x.isnan(), x.isinf(), x.isfinite(), x[1:].signbit(), x != x), EDGES),
    (lambda x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.nan_to_num()), EDGES),
    (lambda x: (x.round(decimals=1), x.round(decimals=-1)), f(9) * 20),
    (lambda x, y: (x.maximum(y), x.fmax(y), x.fmin(y), x.clamp(y, y + 1)), EDGES, EDGES.flip(0)),
    (lambda x: (x.exp(), x.log(), x.log2(), x.log10(), x.log1p(), x.expm1(), x.rsqrt()), EDGES),
    (lambda x: (x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.erf(), x.erfc()), EDGES),
    (lambda x: (x.sinh(), x.cosh(), x.tanh(), x.asinh(), x.acosh(), x.atanh(), x.lgamma()), EDGES),
    (lambda x, y: (x.atan2(y), x.hypot(y), x.copysign(y), x.logaddexp(y), x.xlogy(y)), f(7), f(7)),
    (lambda x, y: (x.logical_and(y), x.logical_xor(y), x.logical_not()), EDGES[:5], SIGNED),
    (lambda m, n, x: (torch.where(m, n, x), x.masked_fill(m, -inf)), mask(5), SIGNED, f(5)),
    (lambda x: (x.int(), x.bool(), x.to(torch.int8), x.long().float()), f(9) * 50),
    (lambda x: (x.view(torch.int32), x.view(torch.uint8), x.view(torch.int64)), f(2, 4)),
    (
        lambda x: (x.half().float(), x.bfloat16().float()),
        t([1.0003, 7e4, -3e-6, 1 + 2**-11, nan, 1e-9]),
    ),
    (lambda n, x: (x * (n.item() // 2 + 1), x + n.item() % 3, n.item() > 2), t(5), f(3)),
    (
        lambda s, x: (x * (s.item() / 2) + round(s.item()), F.pad(x, (1, 0)).clamp(min=s.item())),
        t(0.25),
        f(3),
    ),
]

ROWS["activations"] = [
    (lambda x: (x.relu(), F.relu6(x), F.leaky_relu(x, 0.2), F.hardtanh(x), x.sigmoid()), EDGES),
    (
        lambda x: (F.elu(x, 0.7), F.selu(x), F.celu(x, 2.0), F.softplus(x, 2, 5), F.logsigmoid(x)),
        EDGES,
    ),
    (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)), FINITE),
    (lambda x: (F.hardswish(x), F.hardsigmoid(x), F.softsign(x), F.threshold(x, 0.5, 9)), FINITE),
    (lambda x: (F.softplus(x).log(), F.hardshrink(x), F.softshrink(x), F.rrelu(x)), FINITE),
    (lambda x, a, b: (F.prelu(x, a), F.prelu(x, b), F.glu(x, 1)), f(2, 4, 3), f(4), f(1)),
    (lambda x: (F.dropout(x, 0.5, False), F.dropout2d(x, 0.5, False)), f(1, 2, 2, 2)),
]

ROWS["movement"] = [
    (lambda x: (x.permute(2, 0, 1), x.mT, x.flip(0, 2), x.flatten(1), x[None, :, -1]), f(2, 3, 4)),
    (lambda x: (x[:, 1:9:2], x[-9:1], x.narrow(1, -3, 2), x[:, 4:2], x.expand(2, -1, -1)), f(3, 6)),
    (lambda x: (*x.split(2, 1), *x.chunk(2), *x.unbind(), *x.tensor_split([1, 4], 1)), f(3, 5)),
    (lambda x, n: (torch.cat([x, n, x[:0]]), torch.stack([x, x], -1)), f(5), SIGNED),
    (lambda x: (x.roll(2, 1), x.roll(-7), x.roll((1, 1), (0, 1)), x.rot90()), f(3, 4)),
    (lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x.repeat_interleave(3)), f(2, 3)),
    (lambda x: (x.tril(), x.triu(1), x.diagonal(-1), x[0].diag_embed(1), x.trace()), f(3, 4)),
    (lambda x, y: (x.diagonal_scatter(y, 1), x.select_scatter(y, 1, -1)), f(3, 4), f(3)),
    (lambda x, y: x.slice_scatter(y, 1, 1, None, 2), f(3, 4), f(3, 2)),
    (lambda x: (x.as_strided((2, 3), (1, 2), 1), x.t().as_strided((3,), (5,))), f(3, 4)),
    (lambda x: (x.unfold(1, 3, 2), x.unfold(0, 2, 2), x.flatten().unfold(0, 9, 1)), f(4, 7)),
    (lambda x: (F.pad(x, (1, 2, -1, 3), value=1.5), F.pad(x, (-4, 3))), f(2, 3, 4)),
    (
        lambda x: [F.pad(x, (2, 1, -1, 2), m) for m in ("reflect", "replicate", "circular")],
        f(2, 4, 4),
    ),
    (lambda x: [F.pad(x, (1,) * 6, m) for m in ("reflect", "replicate")], f(1, 1, 2, 3, 2)),
    (
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)),
        f(1, 4, 2, 4),
    ),
    (lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)), f(2, 2, 4, 5)),
    (lambda x: F.fold(x, (4, 5), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)), f(2, 12, 12)),
    (lambda x, n: (x.roll(n.item()), torch.full((2,), n.item()), x.new_zeros(2)), f(5), t(-7)),
    (
        lambda x, y: (x.clone().copy_(y), torch.full_like(x, 2), x.clone().fill_(y[0])),
        f(2, 5),
        SIGNED,
    ),
]

ROWS["indexing"] = [
    (lambda x, a: (x[a], x[:, a], x[..., a, :], x.take(a)), f(3, 4, 5), i(3, 2, 2, low=-3)),
    (lambda x, a, b: (x[a, b], x[:, a, b], x[a, :, b]), f(3, 4, 5), i(3, 2, 1), i(4, 3, low=-4)),
    (
        lambda x, a: (x.index_select(1, a), F.embedding(a.int(), x), F.one_hot(a, 4)),
        f(3, 3),
        i(3, 4),
    ),
    (
        lambda x, a, v: (x.index_put((a,), v), x.index_put((a,), v[0], True)),
        f(4, 3),
        t([-1, 1]),
        f(2, 3),
    ),
    (lambda x, a, v: aten.index_put(x, [a, None, a], v), f(3, 2, 3), t([2, 0]), f(2, 2)),
    (lambda x, m, v: (x.index_put((m,), v), x.index_put((m,), v[0], True)), f(4, 3), mask(4), f(3)),
    (lambda x, m, v: x.index_put((m,), v), f(4, 3), t([True, False, False, True]), f(2, 3)),
    (lambda x, n: x.repeat_interleave(n, 1, output_size=5), f(2, 3), t([2, 0, 3])),
    (lambda m: m.nonzero_static(size=7), mask(3, 3)),
    (lambda x, m, v: x.masked_scatter(m, v), f(3, 4), mask(4), f(12)),
    (
        lambda x, a, v: (x.index_copy(1, a, v), x.index_add(1, a, v, alpha=2)),
        f(2, 4),
        t([3, 0]),
        f(2, 2),
    ),
    (lambda x, a: x.index_fill(1, a, 2.5), f(2, 4), t([-1, 0])),
    (
        lambda x, a: (x.gather(0, a), x.gather(1, a), x.gather(1, a[:1].expand(3, -1))),
        f(3, 4),
        i(3, 2, 3),
    ),
    (
        lambda x, a, v: (x.scatter(1, a, v), x.scatter(0, a, 2.0)),
        f(3, 4),
        t([[2, 0], [1, 2]]),
        f(3, 3),
    ),
    (
        lambda x, a, v: [
            x.scatter_reduce(0, a, v, how, include_self=own)
            for how in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
        ],
        *(f(4, 2), i(3, 5, 2), f(5, 2)),
    ),
    (
        lambda w, a, o: [
            F.embedding_bag(a, w, o, mode=m, padding_idx=1) for m in ("sum", "mean", "max")
        ],
        *(f(5, 3), t([0, 4, 1, 2, 2, 1]), t([0, 3, 3, 5])),
    ),
]

ROWS["reductions"] = [
    (lambda x: (x.sum(), x.sum((0, 2)), x.mean(1, True), x.prod(2), x.amin((1, 2))), f(2, 3, 4)),
    (lambda m: (m.sum(0), m.any(), m.all(1), m.any((0, 1)), m.cumsum(1), m.amax(0)), mask(3, 4)),
    (lambda x: (x.var(), x.std(1), *torch.var_mean(x, 0, correction=0), x.logsumexp(1)), f(3, 4)),
    (lambda x: [x.norm(p, 1) for p in (0, 1, 2, 3, inf, -inf)], f(3, 4)),
    (lambda x: (x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(0)), f(0, 2)),
    (lambda x: (x.sum(0), x.cumsum(0), x.argmax(), *x.max(0), *x.sort(), x.softmax(0)), f()),
    (lambda x: (*x.max(1), *x.min(0, True), x.argmax(), x.argmin(1)), i(3, 3, 4)),
    (lambda x: (x.cumsum(0), x.cumprod(1), (x * 60).logcumsumexp(1)), f(3, 7)),
    (lambda x: (*x.cummax(0), *x.cummin(0)), t([1.0, 1.0, 0.0, 3.0, nan, 5.0, nan])),
    (
        lambda x: (*x.sort(), *x.sort(0, True), *x.topk(2), *x.topk(2, 0, False), x.argsort()),
        f(3, 5),
    ),
    (lambda x: (*x.kthvalue(2), *x.median(1), x.median(), *x.nanmedian(0)), f(4, 5)),
    (lambda x: (*x.median(0), *x.nanmedian(0), x.sort()[0]), t([3.0, nan, 1.0, 2.0])),
    (
        lambda x, e: [torch.bucketize(x, e, right=r) for r in (False, True)],
        EDGES,
        t([-1.0, 0, 0, 1]),
    ),
    (lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, 1), F.pdist(x)), f(4, 3), f(2, 3)),
    (lambda x, y: (F.cosine_similarity(x, y), F.normalize(x), F.mse_loss(x, y)), f(2, 5), f(2, 5)),
]

ROWS["norms"] = [
    (
        lambda x: (x.softmax(1), x.log_softmax(0), aten._safe_softmax(x, 1)),
        t([[-inf, -inf], [1, 2]]),
    ),
    (lambda x, w: (F.layer_norm(x, (3, 4), w, w), F.layer_norm(x, (4,))), f(2, 3, 4), f(3, 4)),
    (lambda x, w: (F.rms_norm(x, (4,), w), F.rms_norm(x * 1e-4, (3, 4))), f(2, 3, 4), f(4)),
    (lambda x, w: (F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w)), f(2, 4, 3), f(4)),
    (lambda x, w: F.batch_norm(x, w, w.exp(), w, -w), f(2, 4, 3), f(4)),
    (lambda x: F.local_response_norm(x, 3), f(1, 5, 2, 2)),
]

ROWS["products"] = [
    (lambda x, y: (x @ y, x[0] @ y, x @ y[:, 0], x[0, 0] @ y, y.T @ x.mT), f(2, 3, 4), f(4, 5)),
    (lambda x, y: (x @ y, torch.einsum("abij,bjk->aik", x, y)), f(2, 1, 3, 4), f(2, 4, 2)),
    (
        lambda x, w, c: (F.linear(x, w, c), F.linear(x[0], w), F.linear(x, w[0])),
        f(2, 4),
        f(3, 4),
        f(3),
    ),
    (lambda c, x: (c.addmm(x, x, beta=0.5, alpha=2), (c * nan).addmm(x, x, beta=0)), f(3), f(3, 3)),
    (lambda x, w: F.bilinear(x, x[:, :3], w, x[0, :2]), f(5, 4), f(2, 4, 3)),
    (lambda x, y: (x @ y, x[:, :0] @ y[:0]), i(9, 2, 3, low=-9), i(9, 3, 2)),
    (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), f(2, 3, 4), f(2, 5, 4)),
    (
        lambda q, m: F.scaled_dot_product_attention(q, q, q, m, scale=0.3),
        f(2, 2, 3, 4),
        f(2, 1, 3, 3),
    ),
    (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        f(1, 4, 2, 3),
        f(1, 2, 5, 3),
    ),
    (lambda q, k: F.scaled_dot_product_attention(q, k, k), f(2, 2, 2, 3, 4), f(5, 4)),
]

ROWS["linear_systems"] = [
    (
        lambda x, y: (x.inverse(), x.det(), *x.slogdet(), torch.linalg.solve(x, y)),
        f(2, 4, 4),
        f(4, 3),
    ),
    (lambda x, y: torch.linalg.solve(x, y, left=False), t([[0.0, 2.0], [1.0, 1.0]]), f(3, 2)),
    (lambda x: (*torch.linalg.lu(x), *torch.linalg.lu_factor(x.T)), f(3, 5)),
    (
        lambda x, y: y.cholesky_solve(torch.linalg.cholesky(x @ x.T + torch.eye(3))),
        f(3, 3),
        f(3, 2),
    ),
    (
        lambda x, y: torch.linalg.solve_triangular(x + 4, y, upper=True, left=False),
        f(3, 3),
        f(2, 3),
    ),
]

ROWS["convolution"] = [
    (
        lambda x, w: (F.conv1d(x, w, None, 2, 1, 4), F.conv1d(x, w, None, 1, 3, 6)),
        f(1, 8),
        f(1, 1, 3),
    ),
    (lambda x, w, c: F.conv1d(x, w, c, 2, 3, 2, 2), f(2, 4, 9), f(6, 2, 3), f(6)),
    (
        lambda x, w: (F.conv1d(x, w, padding="same"), F.conv1d(x, w, padding="valid")),
        f(2, 7),
        f(3, 2, 4),
    ),
    (lambda x, w: F.conv2d(x, w, None, (2, 1), (0, 2), groups=3), f(1, 3, 6, 5), f(6, 1, 2, 3)),
    (
        lambda x, w, c: F.conv3d(x, w, c, (2, 1, 1), 1, groups=2),
        f(2, 4, 4, 3, 3),
        f(2, 2, 3, 2, 2),
        f(2),
    ),
    (lambda x, w, c: F.conv_transpose1d(x, w, c, 3, 2, 2, 2, 2), f(2, 4, 5), f(4, 3, 4), f(6)),
    (
        lambda x, w: [F.conv_transpose1d(x, w, None, s, 1, 0, 1, 2) for s in (1, 7)],
        f(2, 5),
        f(2, 3, 2),
    ),
    (lambda x, w: F.conv_transpose2d(x, w, None, 2, (1, 3), (0, 1)), f(1, 2, 3, 5), f(2, 3, 4, 3)),
    (lambda x, w: F.conv_transpose3d(x, w, None, (2, 1, 2), 1), f(1, 2, 2, 3, 2), f(2, 2, 3, 2, 3)),
]

ROWS["pooling"] = [
    (
        lambda x: (F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 3, 2, 1, True), F.lp_pool1d(x, 2, 2)),
        f(2, 8),
    ),
    (lambda x: F.max_pool2d(x, 2, (2, 1), 1, 2, True, True), f(2, 2, 6, 5)),
    (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3)),
        f(2, 6, 5),
    ),
    (
        lambda x: (*F.max_pool3d(x, 2, return_indices=True), F.avg_pool3d(x, 2, 1, 1)),
        f(1, 2, 4, 3, 4),
    ),
    (lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 2), (7, 3))], f(1, 2, 5, 4)),
    (
        lambda x: (F.adaptive_avg_pool3d(x, 2), *F.adaptive_max_pool2d(x, (2, 3), True)),
        f(2, 3, 5, 4),
    ),
]

ROWS["resampling"] = [
    (
        lambda x: [F.interpolate(x, n, mode=m) for n in (4, 14) for m in ("nearest", "linear")],
        f(1, 2, 7),
    ),
    (lambda x: F.interpolate(x, scale_factor=2.3, mode="linear"), f(1, 1, 40)),
    (
        lambda x: [F.interpolate(x, None, (1.5, 0.7), m) for m in ("nearest-exact", "area")],
        f(1, 2, 3, 9),
    ),
    (
        lambda x: [F.interpolate(x, (5, 3), None, m, True) for m in ("bilinear", "bicubic")],
        f(2, 1, 3, 6),
    ),
    (lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True), f(1, 1, 50, 9)),
    (lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"), f(1, 1, 2, 3, 4)),
    (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, False)
            for mode, padding in [
                ("bilinear", "zeros"),
                ("nearest", "border"),
                ("bicubic", "reflection"),
            ]
        ],
        *(f(1, 2, 4, 5), f(1, 3, 2, 2)),
    ),
    (
        lambda x, g: F.grid_sample(x, g, "bilinear", "reflection", True),
        f(2, 2, 3, 4, 2),
        f(2, 1, 2, 3, 3),
    ),
]

ROWS["complex"] = [
    (lambda x, y: (x * y, x.real, x[0], x[:0]), z(f(3, 2)), z(f(2))),
    (
        lambda x, y: (z(x) * z(y), z(x) / z(y), z(x) + 2j, 1 - z(x), z(x) * y[:, 0]),
        f(4, 2),
        f(4, 2),
    ),
    (
        lambda x: (z(x).abs(), z(x).angle(), z(x).conj() * 2, z(x).exp(), z(x).sqrt(), z(x) ** 2),
        f(4, 2),
    ),
    (lambda x: (z(x).T @ z(x), z(x).sum(0), torch.cat([z(x)[1:], x[..., 0]])), f(3, 3, 2)),
    (lambda x, y: (torch.polar(x.abs(), y), torch.complex(x, y).conj().imag), f(4), f(4)),
    (lambda x: (F.pad(z(x), (1, 0), value=2.0), torch.where(x[:, 0] > 0, z(x), 1)), f(4, 2)),
]

ROWS["fourier"] = [
    (lambda x: [torch.fft.rfft(x, n) for n in (1, 7, 61, 67, 134, 400)], f(2, 100) / 9),
    (lambda x: [torch.fft.irfft(z(x), n) for n in (8, 9, 71, 96)], f(2, 40, 2)),
    (lambda x: (torch.fft.fft(x, norm="ortho"), torch.fft.ifft(x)), f(2100)),
    (lambda x: (torch.fft.fft2(z(x)), torch.fft.irfft2(z(x)), torch.fft.rfftn(x)), f(3, 4, 5, 2)),
    (lambda x: torch.stft(x, 64, 16, 48, torch.hann_window(48), return_complex=True), f(2, 200)),
    (lambda x: torch.istft(z(x), 64, 16, 48, torch.hann_window(48), length=100), f(2, 33, 7, 2)),
    (lambda x: torch.istft(z(x), 10, 3, None, torch.ones(10), False, True), f(6, 4, 2)),
]
