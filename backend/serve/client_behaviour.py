"""Clients change a reply before they send it back, so its state is saved in the changed form."""

from dataclasses import dataclass, replace

from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.parts import Reasoning


@dataclass(frozen=True)
class ClientBehaviour:
    """What one client has been seen to do to replies."""

    drops_reasoning: bool = False
    trims_white_space: bool = False

    def after_seeing(self, answered: History | None, history: History) -> "ClientBehaviour":
        """Learn from the last reply as `history` has it, or else from its older replies."""
        replies = [message for message in history.messages if message.role == "assistant"]
        given = answered.messages[-1] if answered else None
        back = next((each for each in replies if given and each.tag == given.tag), None)
        if given is None or back is None:
            # A reply that is to be continued may be the client's own words.
            older = [each for each in replies if each is not history.messages[-1]]
            is_dropped = not any(each.reasoning for each in older)
            return replace(self, drops_reasoning=is_dropped) if older else self
        return ClientBehaviour(
            not back.reasoning if given.reasoning else self.drops_reasoning,
            back.text != given.text if given.text != given.text.strip() else self.trims_white_space,
        )

    def applied_to(self, answered: History) -> History:
        *earlier, reply = answered.messages
        reply = reply.with_text(reply.text.strip() if self.trims_white_space else reply.text)
        reasoning = Reasoning("" if self.drops_reasoning else reply.reasoning)
        reply = reply.replacing(Reasoning, reasoning)
        return replace(answered, messages=(*earlier, reply))
