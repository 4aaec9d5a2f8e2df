"""A hybrid model that gives set replies, so that tests get tool calls from the real engine.

Each cue, which is a text that a prompt ends with, is one token. Each reply is a chain of tokens of
its own, and the weights make every token predict the next. A reply that comes back in a prompt is
therefore other tokens, and is read again: the worst that a real template does.
"""

import hashlib
import itertools
import json
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from tests.support import models, quick, vocabulary

_PIECE_CHARACTERS = 6
_END = "<|im_end|>"
_MARKERS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
OPENING = f"{_END}\n<|im_start|>assistant\n"

_TEMPLATE = """
{%- set turn = namespace(start=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set turn.start = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools and TOOLS_FIRST %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}
{%- endif %}
{%- for m in messages %}
{%- if tools and not TOOLS_FIRST and loop.index0 == turn.start %}
{{- '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}
{%- endif %}
{{- '<|im_start|>' + m.role }}
{%- if REWRITES and m.role != 'user' and m.role != 'system' and loop.index0 < turn.start %} (old)
{%- endif %}
{{- '\\n' + (m.content or '') }}
{%- if not PARALLEL and (m.tool_calls or []) | length > 1 %}{{ raise_exception('One call') }}
{%- endif %}
{%- for call in m.tool_calls or [] %}
{%- if STRICT and call.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}
{%- if STRICT and m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}
{{- raise_exception('A reply must follow a result') }}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def tool_template(rewrites=False, tools_first=True, parallel=True, strict=False):
    """`rewrites` changes a turn once it is over, as Qwen's does. The others are Mistral's ways."""
    habits = {"REWRITES": rewrites, "TOOLS_FIRST": tools_first, "PARALLEL": parallel}
    template = _TEMPLATE
    for name, value in (habits | {"STRICT": strict}).items():
        template = template.replace(name, str(value).lower())
    return template


def call(name, **arguments):
    """A call as `tool_template` writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def puppet_model(replies, template, markers=_MARKERS, endless=(), **shape):
    """`replies` maps each cue to its reply. Any other prompt gets an empty one.

    The replies in `endless` start again when they end.
    """
    quick.leave_out()
    recipe = hashlib.sha256(json.dumps([replies, template, markers, endless, shape]).encode())
    for module in (__file__, models.__file__, vocabulary.__file__):
        recipe.update(Path(module).read_bytes())
    path = models.CACHE / "models" / recipe.hexdigest()[:12] / "puppet.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _write(draft := path.with_suffix(".draft"), replies, template, markers, endless, shape)
            draft.replace(path)
    return path


def _write(path, replies, template, markers, endless, shape):
    kinds = dict.fromkeys(vocabulary.TOKENS, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(vocabulary.CONTROL_TOKENS, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys((*markers, *replies), gguf.TokenType.USER_DEFINED)
    chains = {reply: _chain(reply, kinds) for reply in dict.fromkeys(replies.values())}
    links = {}
    for cue, reply in replies.items():
        links |= itertools.pairwise([cue, *chains[reply]])
    links |= {chains[reply][-1]: chains[reply][0] for reply in endless}
    model = models._hybrid(path, 0, **shape)
    _replace_ends(model, list(kinds), links)
    writer = model.writer
    vocabulary.add_vocabulary(writer)
    for key in (gguf.Keys.Tokenizer.LIST, gguf.Keys.Tokenizer.TOKEN_TYPE):
        del writer.kv_data[0][key]
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _chain(reply, kinds):
    """Split a reply into tokens that nothing else uses, and add them to `kinds`."""
    rest = "".join(vocabulary._BYTES[byte] for byte in reply.encode())
    chain = []
    while rest:
        size = _PIECE_CHARACTERS
        while size < len(rest) and rest[:size] in kinds:
            size += 1
        piece, rest = rest[:size], rest[size:]
        while piece in kinds and chain:
            del kinds[chain[-1]]
            piece = chain.pop() + piece
        assert piece not in kinds, f"{reply!r} is too like another reply"
        kinds[piece] = gguf.TokenType.NORMAL
        chain.append(piece)
    return chain


def _replace_ends(model, tokens, links):
    """Embeddings so large that the layers cannot change which token follows."""
    numbers = {token: number for number, token in enumerate(tokens)}
    embeddings = np.zeros((len(tokens), model.width))
    head = np.zeros_like(embeddings)
    embeddings[:, 0], head[numbers[_END], 0] = 1000, 4
    directions = {}
    for token, following in links.items():
        signs = model.random.choice([-1.0, 1.0], model.width) * (np.arange(model.width) > 0)
        direction = head[numbers[following]] = directions.setdefault(following, signs)
        embeddings[numbers[token]] = 1000 * direction
    for name, values in (("token_embd.weight", embeddings), ("output.weight", head)):
        del model.writer.tensors[0][name]
        model.add(name, values)


def stepping_model(template, **shape):
    """Calls `step` after a text that ends in "more", and answers one that ends in "done"."""
    replies = {
        "more": call("step", n=1),
        # The end of what the model is told after a kill.
        "effect.": call("step", n=1),
        "done": "That is all.",
        "twice": call("step", n=2) + "\n" + call("step", n=3),
    }
    return puppet_model({cue + OPENING: text for cue, text in replies.items()}, template, **shape)


SUMMARY = "We spoke of dogs, and of the rain."


def summarising_model(**shape):
    """Ends its summaries, as the tiny models never do. It answers a text that ends in "done"."""
    replies = {"summary alone.": SUMMARY, "done": "That is all."}
    cued = {f"{cue}{OPENING}(draft)\n": text for cue, text in replies.items()}
    return puppet_model(cued, models.REWRITING, **shape)


ANSWER = "Because of the tide."
_THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def pondering_model(**shape):
    """Thinks "Hmm. " for ever, a token each. If its reasoning is closed for it, it answers."""
    replies = {"<think>": "Hmm. ", "</think>": ANSWER}
    return puppet_model(replies, _THINKING, endless=("Hmm. ",), **shape)


class Steps:
    """The tool for `stepping_model`. Its results ask for more, until it has run `last` times."""

    def __init__(self, last, text="the rain"):
        self.count, self.last, self.text = 0, last, text

    def step(self, n: int) -> str:
        """Take one step."""
        self.count += 1
        return f"{self.text} {self.count} {'more' if self.count < self.last else 'done'}"

    def give_to(self, chat):
        chat.tools.use(self.step)
        chat.tools.allow("step")
        return self
