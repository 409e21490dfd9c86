"""Small functions whose shapes vary, of every kind that models hold.

An axis is a number, or a size's text such as "2*n + 1". `RANGES` has each size's min, example and
max.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

RANGES = {
    "b": (1, 2, 4),
    "n": (1, 6, 70),
    "m": (1, 5, 19),
    "h": (1, 9, 23),
    "w": (1, 12, 37),
    "H": (8, 16, 41),
    "W": (8, 20, 45),
    "N": (8, 16, 300),
}
TEXT, SIGNAL = ("b", "n", 8), ("b", 4, "N")
IMAGE, LARGE, VOLUME = ("b", 4, "h", "w"), ("b", 4, "H", "W"), (1, 4, "m", "h", "w")
EVEN = ("b", 4, "2*h", "2*w")


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


TABLE, FILTER, VECTOR = weights(70, 8), weights(4, 4, 3, 3), weights(4)
CAUSAL = torch.ones(70, 70).tril().bool()


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def attend(q, k, **options):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(k.sin()), **options)


def manual_attention(x):
    n = x.shape[1]
    scores = x @ x.mT / math.sqrt(x.shape[-1])
    return scores.masked_fill(~CAUSAL[:n, :n], -math.inf).softmax(-1) @ x


def rotary(x):
    angles = torch.outer(torch.arange(x.shape[1]).float(), 0.5 ** torch.arange(4)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def sinusoids(x):
    table, at = torch.zeros(x.shape[1], 8), torch.arange(x.shape[1])[:, None] / 9
    table[:, 0::2], table[:, 1::2] = torch.sin(at * VECTOR), torch.cos(at * VECTOR)
    return x + table


def relative_shift(x):
    scores = x @ x.mT
    b, n, _ = scores.shape
    return F.pad(scores, (1, 0)).view(b, n + 1, n)[:, 1:]


def relative_bias(x):
    at = torch.arange(x.shape[1])
    return TABLE[(at[None] - at[:, None]).clamp(-9, 9) + 9] * x[:, None]


def bucketed_bias(x):
    """As T5 buckets distances. The logarithm of 0 is cast, and then discarded."""
    at = torch.arange(x.shape[1])
    distance = (at[None] - at[:, None]).abs()
    far = 4 + (torch.log(distance.float() / 4) / math.log(11) * 4).long()
    far = torch.min(far, torch.full_like(far, 7))
    return TABLE[torch.where(distance < 4, distance, far)] * x[:, None]


def windows(x):
    b, c, h, w = x.shape
    x = F.pad(x, (0, -w % 4, 0, -h % 4)).roll((-2, -2), (2, 3))
    tiles = x.view(b, c, x.shape[2] // 4, 4, x.shape[3] // 4, 4).permute(0, 2, 4, 3, 5, 1)
    mixed = tiles.reshape(-1, 16, c).softmax(1).view(tiles.shape)
    return mixed.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)[..., :h, :w]


def unet(x):
    coarse = F.conv_transpose2d(F.max_pool2d(x, 2), FILTER[..., :2, :2], stride=2)
    dy, dx = x.shape[2] - coarse.shape[2], x.shape[3] - coarse.shape[3]
    return torch.cat([x, F.pad(coarse, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])], 1)


def same_padding(x):
    """As timm and TensorFlow pad."""
    dy, dx = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
    return F.conv2d(F.pad(x, (dx // 2, dx - dx // 2, dy // 2, dy - dy // 2)), FILTER, stride=2)


def warp(x):
    axes = [torch.linspace(-1, 1, n) for n in x.shape[2:]]
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
    return F.grid_sample(x, grid + x[:, :2].permute(0, 2, 3, 1) / 9, align_corners=True)


def assigned(x):
    x = x.clone()
    x[:, -1], x[:, 1:, :2] = 0, x[:, :-1, 2:4] * 2
    return x


def resizing(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


def like(mode, **options):
    return lambda x, y: F.interpolate(x, y.shape[2:], mode=mode, **options)


def self_attention():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    return lambda x, y: layer(x, y, y, key_padding_mask=(y[..., 0] > 9))


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    mask = nn.Transformer.generate_square_subsequent_mask
    return lambda x: layer(x, mask(x.shape[1]), is_causal=True)


def transposed_to_size():
    down, up = nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)
    return lambda x: x + up(down(x))[..., : x.shape[2], : x.shape[3]]


OTHER, SECOND = ("b", "m", 8), (1, 1, "H", "W")
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    FUNCTIONS = {
        "strided": (nn.Conv2d(4, 6, 3, 2, 1), IMAGE),
        "unpadded": (nn.Conv2d(4, 6, (3, 5), (2, 3), dilation=(2, 1), groups=2), LARGE),
        "depthwise": (nn.Conv2d(4, 4, 5, 2, 2, groups=4), IMAGE),
        "same": (nn.Conv2d(4, 4, 4, padding="same"), IMAGE),
        "same_by_hand": (same_padding, IMAGE),
        "reflected": (nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"), LARGE),
        "circular": (nn.Conv2d(4, 4, 3, 1, 1, padding_mode="circular"), IMAGE),
        "patches": (lambda x: F.conv2d(x, FILTER, stride=3).flatten(2).mT, LARGE),
        "signal": (nn.Sequential(nn.Conv1d(4, 4, 4, 3), nn.Conv1d(4, 2, 2, 2)), SIGNAL),
        "volume": (nn.Conv3d(4, 2, 3, 2, 1), VOLUME),
        "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
        "transposed_signal": (nn.ConvTranspose1d(4, 2, 16, 8, 4), ("b", 4, "n")),
        "transposed_dilated": (nn.ConvTranspose2d(4, 2, 3, (3, 1), dilation=2), IMAGE),
        "unet": (unet, LARGE),
        "max_pool": (nn.MaxPool2d(3, 2, 1), IMAGE),
        "max_pool_ceil": (nn.MaxPool2d(3, 2, ceil_mode=True, return_indices=True), LARGE),
        "max_pool_signal": (nn.MaxPool1d(3, 2), SIGNAL),
        "average_ceil": (nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False), IMAGE),
        "average_padded": (nn.AvgPool2d(3, 3, 1, ceil_mode=True), IMAGE),
        "average_signal": (nn.AvgPool1d(4, 3, 1), SIGNAL),
        "average_whole": (lambda x: F.avg_pool2d(x, x.shape[2:]), IMAGE),
        "max_whole": (lambda x: F.max_pool2d(x, x.shape[2:]), IMAGE),
        "max_whole_signal": (lambda x: F.max_pool1d(x, x.shape[2]), SIGNAL),
        "adaptive_one": (nn.AdaptiveAvgPool2d(1), IMAGE),
        "adaptive": (nn.AdaptiveAvgPool2d((7, 3)), IMAGE),
        "adaptive_signal": (nn.AdaptiveAvgPool1d(5), SIGNAL),
        "adaptive_strip": (nn.AdaptiveAvgPool2d((None, 1)), IMAGE),
        "adaptive_max": (nn.AdaptiveMaxPool2d((1, 3)), IMAGE),
        "nearest": (resizing("nearest", scale_factor=2), IMAGE),
        "nearest_fraction": (resizing("nearest", scale_factor=1.5), IMAGE),
        "nearest_like": (like("nearest"), IMAGE, SECOND),
        "nearest_exact": (like("nearest-exact"), IMAGE, SECOND),
        "bilinear_half": (resizing("bilinear", scale_factor=0.5), LARGE),
        "bilinear_recomputed": (
            resizing("bilinear", scale_factor=0.75, recompute_scale_factor=True),
            LARGE,
        ),
        "bilinear_fixed": (resizing("bilinear", size=(7, 12)), IMAGE),
        "bilinear_corners": (like("bilinear", align_corners=True), IMAGE, SECOND),
        "bicubic_table": (lambda x: x + like("bicubic")(FILTER[:1], x), IMAGE),
        "antialiased": (resizing("bilinear", size=(8, 9), antialias=True), LARGE),
        "area": (resizing("area", scale_factor=0.5), LARGE),
        "linear_signal": (resizing("linear", scale_factor=3), SIGNAL),
        "trilinear": (resizing("trilinear", scale_factor=2), VOLUME),
        "warp": (warp, LARGE),
        "affine": (lambda x: F.affine_grid(x[:, :2, 0, :3], x.shape, False), LARGE),
        "shuffle": (nn.PixelShuffle(2), IMAGE),
        "unshuffle": (nn.PixelUnshuffle(2), EVEN),
        "unfold": (nn.Unfold(3, padding=1, stride=2), IMAGE),
        "fold": (lambda x: F.fold(F.unfold(x, 3), x.shape[2:], 3), LARGE),
        "frames": (lambda x: x.unfold(2, 8, 3) * 2, SIGNAL),
        "windows": (windows, IMAGE),
        "reflect_to_multiple": (lambda x: F.pad(x, (0, -x.shape[2] % 8), "reflect"), SIGNAL),
        "replicate": (nn.ReplicationPad2d(3), IMAGE),
        "pad_to_fixed": (lambda x: F.pad(x, (0, 0, 0, 70 - x.shape[1])), TEXT),
        "pad_or_trim": (lambda x: F.pad(x, (0, 0, 0, 9 - x.shape[1])), TEXT),
        "batch_norm": (nn.BatchNorm2d(4).eval(), IMAGE),
        "group_norm": (nn.GroupNorm(2, 4), LARGE),
        "instance_norm": (nn.InstanceNorm2d(4, affine=True), LARGE),
        "layer_norm_whole": (lambda x: F.layer_norm(x, x.shape[1:]), TEXT),
        "rms_norm": (nn.RMSNorm(8), TEXT),
        "local_response": (nn.LocalResponseNorm(2), IMAGE),
        "normalise": (lambda x: F.normalize(x, dim=1), TEXT),
        "standardise": (lambda x: (x - x.mean(2, True)) / x.std(2, keepdim=True), SIGNAL),
        "by_length": (lambda x: x.sum(1) / x.shape[1] + x.shape[1] ** -0.5, TEXT),
        "by_root": (lambda x: x / x.shape[1] ** 0.5 * x.numel(), TEXT),
        "logsumexp": (lambda x: x.logsumexp(1) + x.log_softmax(1).amax(1), TEXT),
        "causal": (lambda x: attend(x, x, is_causal=True), TEXT),
        "crossed": (attend, TEXT, OTHER),
        "masked": (lambda x, y: attend(x, y, attn_mask=y[:, None, None, :, 0]), TEXT, OTHER),
        "manual_attention": (manual_attention, TEXT),
        "multihead": (self_attention(), TEXT, OTHER),
        "encoder": (encoder(), TEXT),
        "rotary": (rotary, TEXT),
        "sinusoids": (sinusoids, TEXT),
        "positions": (lambda x: x + TABLE[: x.shape[1]], TEXT),
        "last_positions": (lambda x: x + TABLE[-x.shape[1] :], TEXT),
        "relative_shift": (relative_shift, TEXT),
        "relative_bias": (relative_bias, TEXT),
        "bucketed_bias": (bucketed_bias, TEXT),
        "triangle": (lambda x: (x @ x.mT).triu(1) + torch.eye(x.shape[1]), TEXT),
        "einsum": (lambda x, y: torch.einsum("bnc,bmc->bnm", x, y).diagonal(0, 1, 2), TEXT, OTHER),
        "distances": (torch.cdist, TEXT, OTHER),
        "cat": (lambda x, y: torch.cat([x, TABLE[:1].expand(x.shape[0], 1, 8), y], 1), TEXT, OTHER),
        "cat_and_cut": (lambda x, y: torch.cat([x, y], 1)[:, -9:] * 2, TEXT, OTHER),
        "cat_and_split": (
            lambda x, y: torch.cat([x, y], 1).softmax(1).split([x.shape[1], y.shape[1]], 1),
            TEXT,
            OTHER,
        ),
        "shortest": (lambda x, y: x[:, : y.shape[1]] + y[:, : x.shape[1]], TEXT, OTHER),
        "stack": (lambda x: torch.stack([x, -x], 2).flatten(1, 2), TEXT),
        "ends": (lambda x: (x[:, 0], x[:, -1], x[:, x.shape[1] // 2]), TEXT),
        "first_few": (lambda x: x[:, :4].sum(1), TEXT),
        "last_few": (lambda x: x[:, -4:] + 1, TEXT),
        "differences": (lambda x: x[:, 1:] - x[:, :-1], TEXT),
        "empty_sum": (lambda x: x[:, 1:].sum(1), TEXT),
        "steps": (lambda x: (x[:, ::2] + 1, x[:, 1::3] + 1), TEXT),
        "halves": (lambda x: (x[:, : x.shape[1] // 2] * 2, x[:, x.shape[1] // 2 :] * 3), TEXT),
        "chunks": (lambda x: torch.sub(*x.chunk(2, 1)), ("b", "2*n", 8)),
        "uneven_chunks": (lambda x: x.sin().chunk(2, 2), SIGNAL),
        "centre": (lambda x: x.narrow(2, (x.shape[2] - 8) // 2, 8), SIGNAL),
        "whole_frames": (lambda x: x[..., : x.shape[2] // 4 * 4].unflatten(2, (-1, 4)), SIGNAL),
        "assigned": (assigned, TEXT),
        "flip_and_roll": (lambda x: x.flip(1) + x.roll(1, 1) + x.roll(-3, 1), TEXT),
        "repeat": (lambda x: x.repeat_interleave(3, 1) + x.repeat(1, 3, 1), TEXT),
        "repeat_by_size": (lambda x, y: x.repeat_interleave(y.shape[1], 0), TEXT, OTHER),
        "flat": (lambda x: x.transpose(0, 1).reshape(-1, 2).cumsum(0), TEXT),
        "chosen_rows": (lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)], TEXT),
        "sorted": (lambda x: x.sort(1), TEXT),
        "top_few": (lambda x: x.topk(torch.sym_min(5, x.shape[1]), 1), TEXT),
        "median": (lambda x: x.median(1).values, TEXT),
        "ramp": (lambda x: x[..., 0] + torch.linspace(2, x.shape[0], steps=x.shape[1]), TEXT),
        "quarters": (lambda x: x[..., 0] + torch.arange(0, x.shape[1] * 0.25, 0.25), TEXT),
        "halves_of_steps": (lambda x: torch.arange(-1, x.shape[1], 0.5) + x.sum(), TEXT),
        "centred_steps": (
            lambda x: x[..., 0] * torch.arange(-x.shape[1] / 2, x.shape[1] / 2),
            TEXT,
        ),
        "steps_of_a_size": (lambda x: torch.arange(x.shape[1] / 2) + x.sum(), TEXT),
        "length_as_tensor": (lambda x: x + torch.tensor(x.shape[1]), TEXT),
        "shape_as_tensor": (lambda x: x[..., :2] * torch.tensor([x.shape[0], x.shape[1]]), TEXT),
        "counting_down": (lambda x: x[..., 0] * torch.arange(x.shape[1] - 1, -1, -1), TEXT),
        "average_strips": (lambda x: F.avg_pool2d(x, (1, x.shape[3])), IMAGE),
        "max_signal_indices": (nn.MaxPool1d(2, 3, 1, ceil_mode=True, return_indices=True), SIGNAL),
        "max_signal_batch": (nn.MaxPool1d(2), ("b", 4, 9)),
        "max_volume": (nn.MaxPool3d(2, 2, 1, ceil_mode=True), VOLUME),
        "average_volume": (nn.AvgPool3d(2), (1, 2, "H", "W", 4)),
        "adaptive_volume": (nn.AdaptiveAvgPool3d((2, 1, 3)), VOLUME),
        "adaptive_max_signal": (nn.AdaptiveMaxPool1d(1), SIGNAL),
        "adaptive_like": (lambda x, y: F.adaptive_avg_pool2d(x, y.shape[2:]), IMAGE, SECOND),
        "power_pool": (nn.LPPool2d(2, 2), LARGE),
        "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 2), 2), EVEN),
        "transposed_to_size": (transposed_to_size(), IMAGE),
        "causal_convolution": (
            lambda x: F.conv1d(x, FILTER[:, :, 0], padding=2)[..., :-2],
            SIGNAL,
        ),
        "channel_shuffle": (nn.ChannelShuffle(2), IMAGE),
        "glu": (nn.GLU(1), ("b", "2*n", 8)),
        "similarity": (
            lambda x, y: F.cosine_similarity(x[:, None], y[:, :, None], -1),
            TEXT,
            OTHER,
        ),
        "loss": (lambda x: F.cross_entropy(x.mT, x.argmin(2)) + F.mse_loss(x, x.sin()), TEXT),
        "scattered": (lambda x: x.scatter_add(1, x.argsort(1), x.cos()), TEXT),
        "picked": (lambda x: x.take_along_dim(x.argmax(1, keepdim=True), 1), TEXT),
        "masked_fill": (lambda x: x.masked_fill(x < 0, 0).norm(dim=(0, 1)), TEXT),
        "rotated": (lambda x: x.rot90(1, (2, 3)).tile(2, 1).movedim(1, -1), IMAGE),
        "running": (lambda x: x.diff(dim=1, prepend=x[:, :1]).cummax(1).values, TEXT),
        "diagonal_matrix": (lambda x: torch.diag_embed(x[..., 0]) + x[0, :, 0].diag(), TEXT),
        "products": (lambda x: torch.tensordot(x, x, ([0, 1], [0, 1])).trace(), TEXT),
        "grouped_attention": (
            lambda x: F.scaled_dot_product_attention(
                heads(x), x[:, None, :, :4], x[:, None, :, 4:], enable_gqa=True
            ),
            TEXT,
        ),
        "shifted_attention": (lambda x, y: attend(x, y, is_causal=True), TEXT, OTHER),
        "fast_path": (lambda x: attend(x, x, is_causal=bool(x.shape[1] > 1)), TEXT),
        "empty_product": (lambda x: x[:, 1:].prod(1) + (x[:, 1:] > 0).sum(1), TEXT),
        "shifted": (lambda x: F.pad(x[:, :-1], (0, 0, 1, 0)), TEXT),
        "lstm": (nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), TEXT),
        "gru": (nn.GRU(8, 5), TEXT),
        "lstm_batch": (nn.LSTM(8, 4, batch_first=True), ("b", 3, 8)),
    }
