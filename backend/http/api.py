"""The calls that kvchat makes. All but `chat` and `models` are llama.cpp's own."""

from collections.abc import Generator
from typing import Any

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import RequestRefused
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Connection, ServerOptions
from kvchat.backend.http.dialects.base import Dialect
from kvchat.backend.http.dialects.llama_cpp import LlamaCpp, apply_template
from kvchat.backend.http.retries import Retries
from kvchat.backend.http.transport import Transport
from kvchat.backend.tokens import Tokens, as_tokens
from kvchat.backend.waiting import current_cancel


class Api:
    """Owns the paths and fields of one server's calls, and checks the shape of its answers."""

    def __init__(
        self,
        transport: Transport,
        model: str | None = None,
        server: ServerOptions | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        """Without a `dialect`, the server is llama.cpp."""
        self.transport = transport
        self._connection = Connection(transport, model, server)
        self.dialect = dialect or LlamaCpp(self._connection)

    def models(self, cancel: Cancel | None = None) -> list[dict[str, Any]]:
        def ask(prefix: str) -> Generator[object, None, None]:
            yield self.transport.call(f"{prefix}/models", cancel=cancel)

        retries = Retries(cancel or current_cancel())
        while True:
            try:
                (answer,) = self._connection.at_any_prefix(ask)
                break
            except RequestRefused as error:
                retries.wait_or_raise(error)
        listed = answer if isinstance(answer, list) else self._field(answer, "data", list | None)
        entries = ({"id": each} if isinstance(each, str) else each for each in listed or [])
        return [entry for entry in entries if isinstance(entry, dict) and "id" in entry]

    def chat(self, body: dict[str, Any], cancel: Cancel) -> Generator[Chunk, None, None]:
        """Stream the reply to a body that the dialect has built."""
        return self.dialect.chat(body, cancel)

    def end_reasoning(self, reply_id: str) -> None:
        """Have a reply that is streaming close its reasoning. Older builds refuse this."""
        self._post("/v1/chat/completions/control", id=reply_id, action="reasoning_end")

    def props(self, cancel: Cancel | None = None) -> dict[str, Any]:
        answer = self._connection.get("/props", cancel)
        return answer if isinstance(answer, dict) else {}

    def is_frozen(self, seconds: float) -> bool:
        """llama.cpp answers this at once even in the middle of a batch, unless it is frozen."""
        return self.transport.times_out("/health", seconds)

    def render(
        self, messages: list[dict[str, Any]], arguments: dict[str, object], **more: object
    ) -> str:
        body = {"messages": messages, "chat_template_kwargs": arguments, **more}
        return apply_template(self._connection, body)

    def tokenize(self, text: str, is_start: bool = True) -> Tokens:
        answer = self._post("/tokenize", content=text, add_special=is_start, parse_special=True)
        try:
            return as_tokens(self._field(answer, "tokens", list))
        except (TypeError, OverflowError):
            raise self.transport.protocol_error(answer) from None

    def pieces(self, text: str, is_start: bool) -> list[bytes]:
        """The bytes of each token that `tokenize` gives."""
        options = {"add_special": is_start, "parse_special": True, "with_pieces": True}
        answer = self._post("/tokenize", content=text, **options)
        try:
            pieces = (token["piece"] for token in answer["tokens"])
            return [each.encode() if isinstance(each, str) else bytes(each) for each in pieces]
        except (LookupError, TypeError, ValueError):
            raise self.transport.protocol_error(answer) from None

    def detokenize(self, tokens: Tokens) -> str:
        answer = self._post("/detokenize", tokens=tokens.tolist())
        return str(self._field(answer, "content", str))

    def count_input(self, messages: list[dict[str, Any]]) -> int:
        """The tokens of a chat request, its images included. Older engines refuse this."""
        answer = self._post("/v1/chat/completions/input_tokens", messages=messages)
        return int(self._field(answer, "input_tokens", int))

    def prefill(
        self, slot: int, prompt: list[int] | dict[str, object], reuse: bool, cancel: Cancel
    ) -> Generator[Chunk, None, None]:
        """Read tokens, or text and images. Once the stream ends, the slot holds exactly those."""
        body = {"prompt": prompt, "n_predict": 0, "id_slot": slot, "cache_prompt": reuse}
        body |= {"stream": True, "return_progress": True, "temperature": 0}
        return self._connection.stream("/completion", body, cancel)

    def clear(self, slot: int) -> None:
        """Empty a slot. `erase` leaves older engines' own checkpoints, which then get used."""
        self._post("/completion", prompt=[0, 1], n_predict=0, id_slot=slot, cache_prompt=False)

    def probe(self, slot: int, text: str | dict[str, object]) -> list[float]:
        """The log-probabilities of the likeliest tokens after `text`, read from nothing."""
        options = {"n_predict": 1, "n_probs": 8, "temperature": 0, "cache_prompt": False}
        answer = self._post("/completion", prompt=text, id_slot=slot, **options)
        try:
            best = answer["completion_probabilities"][0]["top_logprobs"]
            return [round(entry["logprob"], 3) for entry in best]
        except (KeyError, IndexError, TypeError):
            raise self.transport.protocol_error(answer) from None

    def next_logprobs(self, slot: int, tokens: Tokens) -> tuple[int, list[float]]:
        """How many of `tokens` the slot gave, and the top log-probabilities that follow them."""
        options = {"n_predict": 1, "n_probs": 8, "temperature": 0, "cache_prompt": True}
        fields = ["timings", "completion_probabilities"]
        prompt = tokens.tolist()
        answer = self._post(
            "/completion", prompt=prompt, id_slot=slot, response_fields=fields, **options
        )
        try:
            best = answer["completion_probabilities"][0]["top_logprobs"]
            return answer["timings"]["cache_n"], [float(entry["logprob"]) for entry in best]
        except (KeyError, IndexError, TypeError):
            return 0, []

    def held_tokens(self, slot: int) -> int | None:
        """How many tokens a slot holds. Builds before July 2026 do not tell."""
        try:
            return int(self._connection.get("/slots")[slot]["n_prompt_tokens"])
        except (RequestRefused, LookupError, TypeError, ValueError):
            return None

    def save(self, slot: int, name: str) -> tuple[int, int]:
        """Write the slot to a file. Returns its tokens and bytes."""
        answer = self._post(f"/slots/{slot}?action=save", filename=name)
        return self._field(answer, "n_saved", int), self._field(answer, "n_written", int)

    def restore(self, slot: int, name: str) -> int:
        """Read the slot from a file. Returns its tokens."""
        answer = self._post(f"/slots/{slot}?action=restore", filename=name)
        return int(self._field(answer, "n_restored", int))

    def erase(self, slot: int) -> None:
        self._post(f"/slots/{slot}?action=erase")

    def last_task(self) -> int | None:
        """A number that changes whenever anyone uses a slot, if the server tells it.

        All slots count, because a request on one can empty the others.
        """
        try:
            slots = self._connection.get("/slots")
            return max(int(slot["id_task"]) for slot in slots if "id_task" in slot)
        except (RequestRefused, LookupError, TypeError, ValueError):
            return None

    def adapters(self) -> list[tuple[str, float]]:
        try:
            listed = self._connection.get("/lora-adapters")
            return [(str(entry["path"]), float(entry["scale"])) for entry in listed]
        except (RequestRefused, LookupError, TypeError, ValueError):
            return []

    def _post(self, path: str, **body: object) -> Any:
        return self._connection.post(path, body)

    def _field(self, answer: object, name: str, kind: Any) -> Any:
        if not isinstance(answer, dict) or not isinstance(answer.get(name), kind):
            raise self.transport.protocol_error(answer)
        return answer.get(name)
