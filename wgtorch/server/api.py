"""The endpoints. The model runs on a pool of threads, one for each reply that can run at once."""

from __future__ import annotations

import asyncio
import base64
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar, cast

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from wgtorch.errors import DeviceError, WgtorchError, require
from wgtorch.server import answers, bodies
from wgtorch.server.answers import Json, Progress
from wgtorch.server.guards import Access, Guard, RefusalError
from wgtorch.server.pictures import with_pictures
from wgtorch.tasks.generation.generator import Generator
from wgtorch.tasks.generation.reply import Reply
from wgtorch.tasks.pipeline import Pipeline

Body = TypeVar("Body")
_TEXTS_AT_ONCE = 32
"""Between these, an embedder sees whether its client has left."""
_log = logging.getLogger("wgtorch")


def application(
    model: Generator | Pipeline, name: str, pool: ThreadPoolExecutor, access: Access
) -> ASGIApp:
    """The pool must have no more threads than the generator's `batch`."""
    api = _Api(model, name, pool)
    routes = [
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.complete, methods=["POST"]),
        Route("/v1/embeddings", api.embed, methods=["POST"]),
    ]
    known = (WgtorchError, msgspec.MsgspecError, RecursionError, HTTPException, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(known, _refuse))
    return Guard(app, access)


class _Api:
    def __init__(self, model: Generator | Pipeline, name: str, pool: ThreadPoolExecutor) -> None:
        self._model, self._name, self._pool = model, name, pool
        self._card = {"id": name, "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "wgtorch"}

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        if request.path_params["name"] != self._name:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"the only model here is {self._name}")
        return _json(self._card)

    async def chat(self, request: Request) -> ASGIApp:
        return self._generating(await _body(request, bodies.Chat))

    async def complete(self, request: Request) -> ASGIApp:
        return self._generating(await _body(request, bodies.Completion))

    async def embed(self, request: Request) -> Response:
        require(isinstance(self._model, Pipeline), f"{self._name} generates, and embeds nothing")
        embedder, body = cast(Pipeline, self._model), await _body(request, bodies.Embeddings)
        texts = [body.input] if isinstance(body.input, str) else body.input

        def batches() -> Iterator[tuple[Any, int]]:
            for at in range(0, len(texts), _TEXTS_AT_ONCE):
                before = embedder.tokens_read
                yield embedder(texts[at : at + _TEXTS_AT_ONCE]), embedder.tokens_read - before

        data, tokens = list[Json](), 0
        with self._running([batches]) as results:
            async for vectors, count in results:
                width, tokens = vectors.shape[1], tokens + count
                require(body.dimensions in (None, width), f"this model has {width} dimensions")
                for vector in vectors.astype("<f4"):
                    packed = body.encoding_format == "base64"
                    numbers = base64.b64encode(vector).decode() if packed else vector.tolist()
                    data.append({"object": "embedding", "index": len(data), "embedding": numbers})
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return _json({"object": "list", "data": data, "model": self._name, "usage": usage})

    def _generating(self, body: bodies.Chat | bodies.Completion) -> ASGIApp:
        require(isinstance(self._model, Generator), f"{self._name} embeds: use /v1/embeddings")
        generator, chats = cast(Generator, self._model), isinstance(body, bodies.Chat)
        prompts = [each for each in body.prompts() for _ in range(body.n or 1)]
        most = bodies.MOST_CHOICES
        require(len(prompts) <= most, f"a request may ask for {most} replies, not {len(prompts)}")
        given = {name: value for name, value in body.settings().items() if value is not None}
        settings = {"temperature": generator.settings.usual_temperature(body.num_beams)} | given
        one_call = isinstance(body, bodies.Chat) and body.parallel_tool_calls is False

        replies = list[Reply[str]]()

        def choice(index: int) -> Iterator[Progress]:
            seed = None if body.seed is None else body.seed + index % (body.n or 1)
            start: Any = generator.chat if chats else generator.complete
            sees = chats and generator.reads_pictures
            prompt = with_pictures(prompts[index]) if sees else prompts[index]
            with closing(start(prompt, seed=seed, **settings)) as reply:
                replies.append(reply)
                yield from answers.progress_of(index, reply, one_call)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                with self._running([partial(choice, at) for at in range(len(prompts))]) as events:
                    # A request that is refused gets its status, since no stream has begun.
                    answer = _Answer(body, self._name, await anext(events), events)
                    response = answer.stream(len(prompts)) if body.stream else await answer.whole()
                    await response(scope, receive, send)
            finally:  # A long prompt, or a wait for a slot, is far from its next yield.
                for reply in replies:
                    reply.cancel()

        return respond

    @contextmanager
    def _running(self, jobs: Sequence[Callable[[], Iterator[Any]]]) -> Iterator[AsyncIterator[Any]]:
        """All that the jobs yield. Leaving the block stops each at its next yield."""
        loop, queue, left = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

        def work(job: Callable[[], Any]) -> None:
            with closing(job()) as results:
                for result in results:
                    if left.is_set():
                        return
                    loop.call_soon_threadsafe(queue.put_nowait, result)

        async def results() -> AsyncIterator[Any]:
            for _ in jobs:
                while not isinstance(result := await queue.get(), asyncio.Future):
                    yield result
                result.result()

        futures = [loop.run_in_executor(self._pool, work, job) for job in jobs]
        for future in futures:
            future.add_done_callback(queue.put_nowait)
        try:
            yield results()
        finally:
            left.set()
            for future in futures:
                future.cancel()


class _Answer:
    def __init__(
        self, body: bodies.Generating, model: str, first: Progress, rest: AsyncIterator[Progress]
    ) -> None:
        self._body, self._first, self._rest = body, first, rest
        self._choices = {first.index: first}
        chats = isinstance(body, bodies.Chat)
        self._choice = answers.chat_choice if chats else answers.text_choice
        kind = "chat.completion" + ".chunk" * bool(body.stream) if chats else "text_completion"
        identity = f"{'chatcmpl' if chats else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> Response:
        async for progress in self._rest:
            if progress.first:
                self._choices[progress.index] = progress
            else:
                self._choices[progress.index].extend(progress)
        choices = [self._choice(each, False) for _, each in sorted(self._choices.items())]
        return _json(self._head | {"choices": choices, "usage": self._usage()})

    def stream(self, count: int) -> Response:
        chunks, headers = self._chunks(count), {"Cache-Control": "no-cache"}
        return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")

    async def _chunks(self, count: int) -> AsyncIterator[bytes]:
        # The openai package needs the choices to open in order, whichever of them begins first.
        for index in range(count):
            yield self._chunk(replace(self._first, index=index))
        try:
            async for each in self._rest:
                self._choices[each.index] = each
                if any((each.text, each.reasoning, each.calls, each.logprobs, each.finish_reason)):
                    yield self._chunk(each)
        except Exception as error:  # The status has been sent.
            if not isinstance(error, WgtorchError):
                _log.exception("a reply failed")
            yield _event(_refusal(error).as_json())
            return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _chunk(self, progress: Progress) -> bytes:
        return _event(self._head | {"choices": [self._choice(progress, True)]})

    def _usage(self) -> Json:
        outcomes = [each.outcome for _, each in sorted(self._choices.items()) if each.outcome]
        return answers.usage_of(outcomes, self._body.n or 1)


async def _body(request: Request, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.body(), type=kind)
    except UnicodeDecodeError:
        raise WgtorchError("the request is not UTF-8") from None


def _refusal(error: Exception) -> RefusalError:
    if isinstance(error, HTTPException):
        return RefusalError(error.status_code, error.detail)
    if isinstance(error, DeviceError):
        return RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
    if isinstance(error, WgtorchError | msgspec.MsgspecError | RecursionError):
        return RefusalError(HTTPStatus.BAD_REQUEST, str(error))
    return RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, "wgtorch failed: see the server's log")


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(error).response()


def _json(document: Json) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def _event(document: Json) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"
