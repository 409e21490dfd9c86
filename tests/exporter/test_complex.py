"""Complex arithmetic and Fourier transforms, from export to the device."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.export import Dim

import wgtorch
from tests.exporter.support import Holder, stored_elements


def randn(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), **options)


def assert_matches(runner, module, *inputs):
    with torch.no_grad():
        expected = module(*inputs)
    for name, got in runner(*inputs).items():
        wanted = expected[name].resolve_conj()
        scale = float(wanted.abs().double().square().mean().sqrt())
        torch.testing.assert_close(
            got, wanted, rtol=1e-5, atol=1e-5 * scale, msg=f"{name}: {{}}".format
        )


def check(device, function, *inputs, **members):
    module = Holder(function, **members)
    program = wgtorch.export(module, inputs)
    with wgtorch.Runner(program, device) as runner:
        assert_matches(runner, module, *inputs)
    return program, module


class Mel(nn.Module):
    def __init__(self, size=400, hop=160):
        super().__init__()
        self.size, self.hop = size, hop
        self.register_buffer("window", torch.hann_window(size))
        self.register_buffer("filters", randn(8, size // 2 + 1).abs())

    def forward(self, audio):
        spectrum = torch.stft(audio, self.size, self.hop, window=self.window, return_complex=True)
        mel = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return {"mel": torch.maximum(mel, mel.max() - 8)}


def test_a_mel_front_end_takes_audio_of_any_length(device):
    module, samples = Mel(), Dim("samples", min=400, max=4000)
    program = wgtorch.export(module, (randn(2, 1000),), dynamic_shapes=({1: samples},))
    assert stored_elements(program) < 3000  # No matrix of sines.
    with wgtorch.Runner(program, device) as runner:
        for length in (4000, 401, 1597):
            assert_matches(runner, module, randn(2, length))


def test_spectral_layers_and_rotations(device):
    def layers(self, x):
        spectrum = fft.rfft2(x, norm="ortho")
        mixed = torch.zeros_like(spectrum)
        mixed[..., :3] = torch.einsum("ihw,iohw->ohw", spectrum[..., :3], self.weight)
        pairs = torch.view_as_complex(x.reshape(2, 5, 3, 2))
        return {"filtered": fft.irfft2(mixed, x.shape[1:]), "turned": pairs * self.turns.conj()}

    weight = nn.Parameter(randn(2, 2, 5, 3, dtype=torch.complex64))
    turns = torch.polar(torch.ones(5, 3), randn(5, 3))
    check(device, layers, randn(2, 5, 6), weight=weight, turns=turns)


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: torch.complex(x, x).acos().real, randn(3), r"aten\.acos\S+ it is not.*complex"),
        (torch.abs, randn(3, dtype=torch.complex64), "an input.* is complex.*view_as_real"),
    ],
)
def test_what_stays_out_is_named(function, x, words):
    with pytest.raises(wgtorch.WgtorchError, match=words):
        wgtorch.export(Holder(lambda self, x: function(x)), (x,))


@pytest.mark.slow
def test_arithmetic(device):
    def everything(self, x, y):
        z, w = torch.complex(x, y), torch.complex(y, x[0])
        names = "abs angle sgn sqrt rsqrt exp log sin cos reciprocal neg square sum mean"
        results = {name: getattr(torch, name)(z) for name in names.split()}
        results |= {
            "quotient": z / w,
            "by real": z / y,
            "of real": 2 / z,
            "shifted": 1 - 2j * z + x,
        }
        results |= {"power": z**w, "root": z**0.3, "base": 2**z, "imaginary": torch.exp(1j * x)}
        results |= {
            "product": z @ w.mH,
            "layer": self.layer(z),
            "norm": z.norm(),
            "imag": z.conj().imag,
        }
        results |= {"joined": torch.cat([z, x, *w.chunk(2)]), "padded": F.pad(z, (1, 2), value=3)}
        results |= {"chosen": torch.where(x > 0, z, 1j), "picked": z[[2, 0]].roll(1, 1).cumsum(0)}
        results |= {"convolved": F.conv1d(z[None], w[:2, :4, None]), "shift": fft.fftshift(z)}
        results |= {"parts": x @ self.table.real + x @ self.table.imag, "ones": torch.ones_like(z)}
        return results | {"equal": (z == z.conj().conj()).float() + (z != w), "mixed": x * w.conj()}

    layer, table = nn.Linear(6, 3, dtype=torch.complex64), randn(6, 300, dtype=torch.complex64)
    check(device, everything, randn(4, 6), randn(24).view(4, 6), layer=layer, table=table)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 97, 1009, 2 * 3 * 5 * 7 * 11, 2**16, 100_003])
def test_any_length(device, length):
    def both_ways(self, x):
        spectrum = fft.rfft(x)
        return {"spectrum": spectrum, "signal": fft.irfft(spectrum, length)}

    check(device, both_ways, randn(2, length))


@pytest.mark.slow
def test_phases_of_real_bins_have_torchs_sign(device):
    check(device, lambda self, x: {"phase": fft.rfft(x).angle()[:, [0, -1]]}, randn(16, 526))


@pytest.mark.slow
@pytest.mark.parametrize("longest", [40, 700])
def test_the_length_of_a_transform_varies(device, longest):
    def mixing(self, x):
        smooth = fft.irfft(fft.rfft(x, dim=0) * 1j, x.shape[0], dim=0)
        return {"mixed": fft.fftn(x).real, "smooth": smooth + x}

    module, length = Holder(mixing), Dim("length", min=1, max=longest)
    program = wgtorch.export(module, (randn(9, 6),), dynamic_shapes=(({0: length},),))
    with wgtorch.Runner(program, device) as runner:
        for rows in (longest, 1, 37, 2, 16):
            assert_matches(runner, module, randn(rows, 6))


@pytest.mark.slow
def test_a_mask_between_stft_and_istft(device):
    def denoise(self, audio):
        spectrum = torch.stft(audio, 64, 24, window=self.window, return_complex=True)
        masked = torch.polar(spectrum.abs().tanh(), spectrum.angle())
        return {
            "audio": torch.istft(masked, 64, 24, window=self.window),
            "whole": torch.istft(masked, 64, 24, window=self.window, length=audio.shape[1]),
        }

    module, samples = Holder(denoise, window=torch.hann_window(64)), Dim("samples", min=64, max=999)
    program = wgtorch.export(module, (randn(2, 300),), dynamic_shapes=(({1: samples},),))
    with wgtorch.Runner(program, device) as runner:
        for length in (999, 64, 241):
            assert_matches(runner, module, randn(2, length))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_tone_verifies(device, precision):
    audio = torch.sin(torch.arange(3200) * 0.3)[None] + 0.01 * randn(1, 3200)
    wgtorch.assert_verifies(Mel(), (audio,), device=device, precision=precision)
