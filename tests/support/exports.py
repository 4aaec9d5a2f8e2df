"""Small exports in other tools' formats."""

import io
import zipfile


def gpt(role, *parts, **fields):
    return {"author": {"role": role}, "content": {"content_type": "text", "parts": parts}, **fields}


def chatgpt(chat_id="gpt-1", /, **nodes):
    """Each node is given as key=(parent, message)."""
    mapping = {key: {"parent": parent, "message": body} for key, (parent, body) in nodes.items()}
    return {"id": chat_id, "title": None, "mapping": mapping}


def chatgpt_chain(*texts, chat_id="gpt-1"):
    nodes = {
        f"n{n}": (f"n{n - 1}", gpt("assistant" if n % 2 else "user", text))
        for n, text in enumerate(texts)
    }
    return chatgpt(chat_id, **nodes) | {"current_node": f"n{len(texts) - 1}"}


def turns(*texts):
    """OpenAI messages in which the user and the assistant take turns."""
    return [{"role": "assistant" if n % 2 else "user", "content": t} for n, t in enumerate(texts)]


def pi_session(*texts):
    entries = [{"type": "message", "message": message} for message in turns(*texts)]
    return [{"type": "session", "id": "pi-1", "cwd": "/project"}, *entries]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()
