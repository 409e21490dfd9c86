"""Sound files as programs write them, made with PyAV."""

import io
from types import SimpleNamespace

import av
import numpy as np


def tone(seconds, rate, pitch=440):
    """With a little noise, so that every frame of a codec takes some room."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).normal(0, 0.01, len(time))
    return (0.3 * np.sin(2 * np.pi * pitch * time) + noise).astype(np.float32)


def encoded(samples, rate, form, codec, layout="stereo", pipe=False, video=False, **options):
    """What is written to a `pipe` cannot be given its length afterwards."""
    file = io.BytesIO()
    target = SimpleNamespace(write=file.write) if pipe else file
    own = {"strict": "experimental"} | options.pop("codec_options", {})
    with av.open(target, "w", format=form, options=options) as container:
        pictures = video and container.add_stream("mpeg4", rate=2, width=16, height=16)
        sound = codec and container.add_stream(codec, rate=rate, layout=layout, options=own)
        for start in range(0, len(samples), rate // 2):
            if pictures:
                container.mux(pictures.encode(av.VideoFrame(16, 16, "yuv420p")))
            if sound:
                piece = np.repeat(samples[start : start + rate // 2], sound.layout.nb_channels)
                frame = av.AudioFrame.from_ndarray(piece[None], format="flt", layout=layout)
                frame.rate, frame.pts = rate, start
                container.mux(sound.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode(None))
    return file.getvalue()
