"""An MCP result as text, with what is not text kept beside it."""

import base64
import json
import mimetypes
import re

from mcp import types

from kvchat.sessions.tools.toolset import Media, ToolResult

_TEXT_TYPE = re.compile(r"text/|application/(?:.*\+)?(?:json|xml|yaml)\b")


def tool_result(result: types.CallToolResult) -> ToolResult:
    texts: list[str] = []
    media: list[Media] = []

    def keep(media_type: str, encoded: str) -> None:
        name = f"result-{len(media) + 1}{mimetypes.guess_extension(media_type) or ''}"
        media.append(Media(name, media_type, base64.b64decode(encoded)))
        texts.append(f"[{name}: {media_type}, {len(media[-1].data):,} bytes]")

    for part in result.content:
        match part.resource if isinstance(part, types.EmbeddedResource) else part:
            case types.TextContent(text=text):
                texts.append(text)
            case types.TextResourceContents(uri=uri, text=text):
                texts.append(f"[{uri}]\n{text}")
            case types.ResourceLink(uri=uri, name=name):
                texts.append(f"[Link to {name}: {uri}]")
            case types.ImageContent() | types.AudioContent() as encoded:
                keep(encoded.mime_type, encoded.data)
            case types.BlobResourceContents(uri=uri, mime_type=str(kind), blob=blob) if (
                _TEXT_TYPE.match(kind)
            ):
                texts.append(f"[{uri}]\n{base64.b64decode(blob).decode(errors='replace')}")
            case types.BlobResourceContents(mime_type=media_type, blob=blob):
                keep(media_type or "application/octet-stream", blob)
    if result.structured_content is not None and not _repeats_content(result, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return ToolResult("\n".join(texts), bool(result.is_error), tuple(media))


def _repeats_content(result: types.CallToolResult, texts: list[str]) -> bool:
    """Whether the model learns all of the structured data from the other parts of the result."""
    data = result.structured_content
    parsed = [_parsed(text) for text in texts]
    parts = [
        each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in result.content
    ]
    copies = [*texts, *parsed, "\n".join(texts), texts, parsed, parts]
    # SDKs wrap a value that is not an object, as in {"result": [1, 2]}.
    is_wrapper = isinstance(data, dict) and len(data) == 1
    value = next(iter(data.values())) if is_wrapper else data
    return bool(texts) and (data in copies or value in copies)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
