"""/tree: every branch of a chat, and what going on from each message would cost."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content

from kvchat.backend.errors import KvchatError
from kvchat.sessions.chat.records import BranchCost, Message
from kvchat.tui.printable import one_line
from kvchat.tui.screens.compare import CompareScreen, nearest_fork
from kvchat.tui.screens.kit import message_text
from kvchat.tui.screens.kit.formatting import beside
from kvchat.tui.screens.kit.keys import CLOSE, MOVES, PREVIEW, TREE
from kvchat.tui.screens.kit.lines import Pager, RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip
from kvchat.tui.screens.kit.searching import SearchOverlay
from kvchat.tui.screens.kit.text import TextScreen
from kvchat.tui.screens.tree_layout import MOST_LEVELS
from kvchat.tui.screens.tree_steps import describe_steps
from kvchat.tui.screens.tree_view import FILTERS, TreeView
from kvchat.tui.undo import DeletedBranches
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

_ROW_ACTIONS = ("choose", "fold", "unfold", "jump", "compare", "label", "fork", "delete")
_FORK_ACTIONS = ("fold", "unfold", "jump", "compare")
_WATCH_SECONDS = 0.5
# Background warming changes the costs, so they are fetched again: at most this often, and with
# a pause of this many times what the last fetch took, to leave the CPU to the engine.
_COST_SECONDS = 3.0
_COST_REST_FACTOR = 20


@dataclass(frozen=True)
class TreeChoice:
    action: Literal["edit", "continue", "fork"]
    message_id: str


class TreeScreen(SearchOverlay[TreeChoice]):
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *TREE, *PREVIEW, CLOSE]

    def __init__(self, conversation: "Conversation") -> None:
        super().__init__("type to search")
        self._conversation = conversation
        self._loaded = self._tree_state()
        active_id = conversation.chat.active_message_id
        self._view = TreeView(conversation.tree, active_id)
        # Where the user last put the cursor, which a search without matches must not lose.
        self._cursor_id = active_id
        self._costs: dict[str, BranchCost] = {}
        self._cost_width = 0
        self._costs_due = 0.0
        self._deleted = DeletedBranches(conversation)
        self._heading = Heading()
        self._rows = RowList(self._draw_row)
        self._preview = Pager(classes="-preview")

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self.field
        with Container(classes="panes"):
            yield self._rows
            yield Container(self._preview, classes="preview")
        yield KeyStrip()

    def on_mount(self) -> None:
        self._show()
        self.call_after_refresh(self._watch_conversation)
        self.set_interval(_WATCH_SECONDS, self._watch_conversation)

    @property
    def selected(self) -> Message:
        return self._view.message(self._rows.cursor)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        folds_steps = action in ("fold", "unfold") and self._view.step_runs
        if action in _FORK_ACTIONS and not (self._view.outline.forks or folds_steps):
            return False
        if action in _ROW_ACTIONS:
            # Another process may have deleted the message since the rows were laid out.
            return bool(self._view.layout) and self.selected.id in self._conversation.tree
        return action != "undo" or bool(self._deleted)

    def hint_for(self, binding: Binding) -> str:
        if binding.id == "tree.choose":
            return "edit" if self.selected.role == "user" else "go on"
        return super().hint_for(binding)

    def search_changed(self) -> None:
        was_on = self.selected.id if self._view.layout else self._cursor_id
        self._view.search(self.words)
        if not self.searched and was_on:
            self._view.reveal(was_on)
        self._show(was_on)

    def on_row_list_moved(self) -> None:
        message = self.selected if self._view.layout else None
        self._preview.show(partial(self._preview_lines, message))
        self.update_hints()

    def on_row_list_chosen(self) -> None:
        if self.check_action("choose", ()):
            self.action_choose()

    def action_choose(self) -> None:
        message = self._last_of_row()
        self.finish(TreeChoice("edit" if message.role == "user" else "continue", message.id))

    def action_fork(self) -> None:
        self.finish(TreeChoice("fork", self._last_of_row().id))

    def action_fold(self) -> None:
        if not self.searched:
            self._show(self._view.fold(self._rows.cursor).id)

    def action_unfold(self) -> None:
        message = self.selected
        self._view.unfold(self._rows.cursor)
        self._show(message.id)

    def action_jump(self, direction: int) -> None:
        self._rows.select(self._view.layout.next_branch(self._rows.cursor, direction))

    def action_filter(self) -> None:
        was_on = self.selected.id if self._view.layout else self._cursor_id
        self._view.next_filter()
        self._show(was_on)

    def action_compare(self) -> None:
        tree = self._conversation.tree
        head = nearest_fork(tree, self.selected.id)
        if head is None:
            self.show_note("No fork leads to this message. Select one in a branch.")
            return

        def chosen(leaf_id: str | None) -> None:
            if leaf_id is not None:
                self.finish(TreeChoice("continue", leaf_id))

        active_id = self._conversation.chat.active_message_id
        self.app.push_screen(CompareScreen(tree, head.id, active_id), chosen)

    def action_label(self) -> None:
        message = self.selected

        def save(label: str | None) -> None:
            if label is not None:
                write = partial(self._conversation.set_label, message.id, label.strip() or None)
                self.store_typed(write, partial(self._reload, message.id))

        self.app.push_screen(TextScreen("Label (empty for none)", message.label or ""), save)

    def action_delete(self) -> None:
        message = self.selected
        count = counted(len(self._deleted.delete(message.id)), "message")
        self._reload(message.parent_id)
        self.show_note(f"Deleted {count}. {self.key_for('tree.undo')} undoes it, until you quit.")

    def action_undo(self) -> None:
        restored = self._deleted.undo()
        self._reload(restored[0].id)
        self.show_note(f"Brought back {counted(len(restored), 'message')}.")

    def _last_of_row(self) -> Message:
        return [self.selected, *self._view.steps(self._rows.cursor)][-1]

    def _tree_state(self) -> tuple[object, ...]:
        # A change by another process replaces the tree. One made here changes it in place.
        conversation, tree = self._conversation, self._conversation.tree
        return tree, len(tree), conversation.leaf, conversation.chat.title, conversation.busy

    def _watch_conversation(self) -> None:
        """Behind this screen a reply may stream, the chat warm, or another process change it."""
        if self._tree_state() != self._loaded:
            self._reload(self._surviving_cursor() if self._view.layout else self._cursor_id)
        if (started := time.monotonic()) >= self._costs_due:
            self._costs_due = float("inf")
            done = partial(self._show_costs, started)
            self.jobs.run(self._conversation.branch_costs, done, self._costs_failed)

    def _surviving_cursor(self) -> str | None:
        """The message under the cursor or, if that was deleted, its nearest remaining ancestor."""
        outline, place = self._view.outline, self._view.layout.places[self._rows.cursor]
        while place >= 0 and outline.messages[place].id not in self._conversation.tree:
            place = outline.parents[place]
        return outline.messages[place].id if place >= 0 else None

    def _show_costs(self, started: float, costs: dict[str, BranchCost]) -> None:
        now = time.monotonic()
        self._costs_due = now + max(_COST_SECONDS, (now - started) * _COST_REST_FACTOR)
        if costs != self._costs:
            self._costs = costs
            largest = max(costs.values(), key=lambda cost: cost.tokens, default=None)
            self._cost_width = message_text.short_cost(largest).cell_length + 1 if largest else 0
            self._rows.redraw()
            self._preview.redraw()

    def _costs_failed(self, error: KvchatError) -> None:
        self.show_note(f"The cost of branching is unknown. {error}", "$error")

    def _reload(self, message_id: str | None) -> None:
        self._loaded = self._tree_state()
        self._view.load(self._conversation.tree, self._conversation.chat.active_message_id)
        self._show(message_id)

    def _show(self, message_id: str | None = None) -> None:
        self._cursor_id = message_id or self._cursor_id
        view = self._view
        self._rows.show(len(view.layout), view.row_near(self._cursor_id), empty=self._why_empty())
        title = one_line(self._conversation.chat.title)
        self._heading.show(Content.assemble(("Tree", "bold"), "  ", title), self._summary())

    def _why_empty(self) -> str:
        if not self._view.outline.messages:
            return "This chat has no messages yet."
        if self._view.filter == "labelled" and not self.searched:
            return "No message has a label yet."
        return "No message matches."

    def _summary(self) -> Content:
        view = self._view
        count = counted(len(view.outline.messages), "message")
        if self.searched or view.filter != "all":
            count = f"{len(view.layout):,} of {count}"
        tabs = [
            Content.styled(name, "bold underline" if name == view.filter else "dim")
            for name in FILTERS
        ]
        return Content.assemble((count, "dim"), "   ", Content(" ").join(tabs))

    def _draw_row(self, row: int, width: int) -> Content:
        layout, message = self._view.layout, self._view.message(row)
        steps = self._view.steps(row)
        levels = max(3, min(width // 16, MOST_LEVELS))
        active = layout.places[row] < self._view.outline.active_count
        start = Content.assemble(
            (layout.guides(row, levels), "dim"),
            ("• " if active else "  ", "$accent"),
            message_text.role_tag("tool" if steps else message.role),
            " ",
        )
        end = message_text.badges(message)
        if hidden := layout.branches[row].hidden:
            end += Content.styled(f" ▸ +{hidden:,}", "bold $primary")
        cost = Content()
        if known := self._costs.get(steps[-1].id if steps else message.id):
            cost = message_text.short_cost(known)
        cost = cost.pad_right(max(self._cost_width - cost.cell_length, 0))
        room = max(width - start.cell_length - end.cell_length - cost.cell_length - 2, 1)
        if steps:
            text = Content.styled(f"▸ {one_line(describe_steps(steps))}", "dim")
        else:
            text = message_text.gist(message, room, self.words)
        text = text.truncate(room, ellipsis=True)
        return beside(start + text + end, cost, width)

    def _preview_lines(self, message: Message | None, width: int) -> Iterator[Content]:
        if message is None or message.id not in self._conversation.tree:
            return
        siblings = [each.id for each in self._conversation.tree.branches(message.id)]
        number = f"branch {siblings.index(message.id) + 1} of {len(siblings)}"
        heading = message_text.byline(message, number if len(siblings) > 1 else "")
        steps = self._view.steps(self._view.row_near(message.id))
        cost = self._costs.get(steps[-1].id if steps else message.id)
        cost_line = message_text.long_cost(cost) if cost else Content()
        if self.has_class("-wide"):
            yield from (heading, *(cost_line.wrap(width) if cost else ()), Content())
        else:
            yield beside(heading, cost_line, width)
        if steps:
            yield from message_text.step_lines(steps, width)
        else:
            yield from message_text.body_lines(message, width, self.words)
