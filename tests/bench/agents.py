"""The table in docs/agents.md: tokens that the real coding agents have read again.

    python -m tests.bench.agents TEMPLATE [CLIENT ...]

TEMPLATE is a file that holds Qwen3.5's chat template. The clients must be on the PATH. They run
commands, so each gets an empty environment, home and working folder, in a network namespace that
has only loopback. That needs Linux, with `unshare` and `ip`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download

from tests.support import models, puppet
from tests.support.chats import words

# The clocks of these time zones are 24 hours apart.
FIRST_DAY, NEXT_DAY = "Etc/GMT+12", "Etc/GMT-12"
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OPENING = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
USE_A_TOOL = "Look around."
CALLS = {
    "claude": ("Bash", "command", "ls"),
    "codex": ("exec_command", "cmd", "ls"),
    "opencode": ("glob", "pattern", "*.txt"),
    "pi": ("read", "path", "note.txt"),
}
# How each client starts, resumes and forks a session. A fork's ID is filled in.
COMMANDS = {
    "claude": ("-p", "-c -p", "-c --fork-session -p"),
    "codex": ("exec", "exec resume --last", "exec fork ID"),
    "opencode": ("run", "run -c", "run -c --fork"),
    "pi": ("-p", "-c -p", "--fork ID -p"),
}
CONTEXT = 65_536
# Claude Code asks again for a summary that lacks these tags.
ANSWER = "<summary>The folder holds one note, and nothing is left to do.</summary>"


def build_model(path, template, client):
    """A hybrid with SmolLM2's vocabulary. It thinks and answers, or on one cue calls a tool."""
    source = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer, types = json.loads(Path(source).read_text()), gguf.TokenType
    numbers = tokenizer["model"]["vocab"]
    kinds = dict.fromkeys(sorted(numbers, key=numbers.get), types.NORMAL)
    kinds |= {each["content"]: types.CONTROL for each in tokenizer["added_tokens"]}
    # opencode puts quotes around a message that has spaces.
    use_a_tool = (f'"{USE_A_TOOL}"' if client == "opencode" else USE_A_TOOL) + OPENING
    markers = ("<think>", "</think>", *puppet._MARKERS, use_a_tool)
    kinds |= dict.fromkeys(markers, types.USER_DEFINED)
    call = "<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>".format(*CALLS[client])
    replies = {
        # The vocabulary's line break, with which every other prompt ends.
        "Ċ": f"That is easy.\n</think>\n\n{ANSWER}",
        use_a_tool: f"I need a tool.\n</think>\n\n<tool_call>\n{call}\n</tool_call>",
    }
    links = {}
    for cue, reply in replies.items():
        chain = puppet._chain(reply, kinds)
        links |= zip([cue, *chain], chain, strict=False)
    model = models._hybrid(path, 0)
    puppet._replace_ends(model, list(kinds), links)
    writer, merges = model.writer, tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_eos_token_id(numbers["<|im_end|>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Sessions:
    """One client's runs. Each has a new server and a new engine."""

    def __init__(self, root, client, template):
        self.root, self.client = root, client
        for name in ("user", "project", "kvchat/config"):
            (root / name).mkdir(parents=True, exist_ok=True)
        (root / "project/note.txt").write_text("Buy bread.\n")
        (root / "kvchat/config/config.toml").write_text("[engine]\nthreads = 1\n")
        subprocess.run(["git", "init", "-q"], cwd=root / "project", check=True)
        if not (root / "hybrid.gguf").exists():
            build_model(root / "hybrid.gguf", template, client)

    def run(self, command, text, zone=FIRST_DAY, context=CONTEXT):
        """The measurements of the run's requests."""
        root, earlier = self.root, len(self.requests())
        arguments = [self.first_id() if word == "ID" else word for word in command.split()]
        variables = {"PATH": os.environ["PATH"], "HOME": root / "user", "TZ": zone}
        variables |= {"KVCHAT_HOME": root / "kvchat", "PYTHONPATH": Path(__file__).parents[2]}
        launch = ["launch", self.client, "-m", root / "hybrid.gguf", "--ctx-size", str(context)]
        counted = [sys.executable, "-m", "tests.bench.counted_launch", root / "requests.jsonl"]
        subprocess.run(
            [*ISOLATED, *counted, *launch, "--", *arguments, text],
            cwd=root / "project",
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            check=True,
        )
        return self.requests()[earlier:]

    def requests(self):
        path = self.root / "requests.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def first_id(self):
        """Codex and pi put a session's time and ID into the name of its file."""
        first = min((self.root / "user").glob(".*/**/sessions/**/*.jsonl"), key=lambda p: p.name)
        return re.search(r"\w{8}(-\w{4}){3}-\w{12}", first.name)[0]

    def compact(self):
        resume, text = COMMANDS[self.client][1], "Go on."
        if self.client == "claude":
            return self.run(resume, "/compact", NEXT_DAY) + self.run(resume, text, NEXT_DAY)
        if self.client == "codex":
            return self.run(f"-c model_auto_compact_token_limit=1000 {resume}", text, NEXT_DAY)
        if self.client == "opencode":
            # It has no other trigger than a context that is three quarters full.
            return self.run(resume, words(4500), NEXT_DAY, 16_384)
        settings = {"compaction": {"reserveTokens": CONTEXT - 1000, "keepRecentTokens": 10}}
        (self.root / "user/.pi/agent/settings.json").write_text(json.dumps(settings))
        return self.run(resume, text, NEXT_DAY)


def measure(sessions):
    """Pairs of a row's name and its cell."""

    def read_again(requests):
        turns = [each for each in requests if each["has_tools"]]
        return f"{max(each['read_again'] for each in turns):,} of {turns[0]['shared']:,}"

    start, resume, fork = COMMANDS[sessions.client]
    sessions.run(start, "What does this project do?")
    tool_turn = sessions.run(resume, USE_A_TOOL)
    assert len(tool_turn) == 2, "The client sent no tool result."
    yield "Resuming", read_again(tool_turn)
    yield "Forking", read_again(sessions.run(fork, "And in a fork?"))
    next_day = sessions.run(resume, "Good morning.", NEXT_DAY)
    # pi alone states no date.
    assert next_day[0]["dates"] != tool_turn[0]["dates"] or sessions.client == "pi"
    yield "Resuming on the next day", read_again(next_day)
    requests = sessions.compact()
    number, summary = next(each for each in enumerate(requests) if each[1]["asks_for_summary"])
    yield "The request for a summary", f"{summary['read_again']:,} of {summary['shared']:,}"
    after = next(e for e in requests[number:] if e["has_tools"] and not e["asks_for_summary"])
    yield "The turn after compaction", f"{after['start_read']:,} of {after['start']:,}"
    (sessions.root / "user/.pi/agent/settings.json").unlink(missing_ok=True)
    yield "A new session", read_again(sessions.run(start, "Is anything missing?"))


def main(template, *clients):
    for client in clients or COMMANDS:
        # Codex refuses a home in the system's temporary folder.
        with tempfile.TemporaryDirectory(dir=models.CACHE) as root:
            for row, cell in measure(Sessions(Path(root), client, Path(template).read_text())):
                print(f"| {client} | {row} | {cell} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
