"""A chat's prompt opens with the day on which it began. A later day is told with its message."""

from dataclasses import replace
from datetime import date

from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.parts import Day, Text

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def with_date_note(message: HistoryMessage, day: str) -> HistoryMessage:
    """The message, with a note that tells the model of `day`, such as 2026-12-31.

    The note ends the message, so that what was read while the user typed still fits. It is part of
    stored chats' prompts: another wording, or one that follows the locale, costs their checkpoints.
    """
    weekday = _WEEKDAYS[date.fromisoformat(day).weekday()]
    note = Text(f"\n\n[The date has changed. Today is {weekday}, {day}.]")
    return replace(message, parts=(*message.parts, note))


def with_new_dates(history: History) -> History:
    """The history with a note on each message that opens a new day, or itself if none does."""
    messages, told, has_notes = list(history.messages), history.options.day.isoformat(), False
    for number, message in enumerate(messages):
        for day in message.parts_of(Day) if message.role == "user" else ():
            if day.text != told:
                told, has_notes = day.text, True
                messages[number] = with_date_note(message, told)
    return replace(history, messages=tuple(messages)) if has_notes else history
