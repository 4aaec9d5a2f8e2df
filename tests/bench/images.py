"""Going on after a restart in a chat that has an image."""

from statistics import median

from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.sessions import ChatSettings, image_attachment
from tests.bench.harness import Plain, first_token, fresh_home, ms, question, restarted
from tests.bench.report import at_least, at_most
from tests.support.chats import FEW, Session
from tests.support.models import timed_hybrid
from tests.support.vision import picture, timed_projector

RESTARTS = 3


def run():
    model, projector = timed_hybrid(), timed_projector()
    file = image_attachment("a.png", picture(size=(1024, 768)))
    settings = ChatSettings(
        model=str(model), mmproj=str(projector), max_tokens=12, ctx_size=8192, temperature=0
    )
    with fresh_home() as home, Session(home, settings) as session:
        leaf = session.chat.send(question(0), [file]).id
        tokens, _ = session.chat.count_image_tokens(file.image)
        engine = session.workspace.backend.last_engine(session.chat.target())
        messages = PromptRenderer(engine).messages(session.chat.history(leaf))
        turns = []
        for number in range(1, RESTARTS + 1):
            turns.append(first_token(restarted(session, [file]), question(number), leaf))
        plain = Plain(model)
        plain.command += ["--mmproj", str(projector)]
        with plain:
            cold = plain.turn(messages, question(1), temperature=0)[0]
    ours = median(seconds for seconds, _ in turns)
    again = max(reply.run.counts.reprocessed_tokens for _, reply in turns)
    what = f"Tokens reprocessed after a restart in a chat with an image, against {FEW}"
    yield at_most(what, again / FEW, 1, f"{again}; hybrid, an image of {tokens:,} tokens")
    what = "First token of that message: a cold read, against kvchat"
    yield at_least(what, cold / ours, 10, f"{cold:.1f} s against {ms(ours)}")
