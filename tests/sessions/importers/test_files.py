"""Files as people save them, damaged files, folders and zips."""

import io
import json
import tracemalloc
import zipfile

import pytest

from kvchat.sessions.chat.records import Message
from kvchat.sessions.errors import InputError
from kvchat.sessions.exchange.importers import json_stream, sources
from kvchat.sessions.exchange.importers.importer import import_paths
from tests.support.exports import chatgpt, chatgpt_chain, gpt, pi_session, turns, zipped
from tests.support.records import active, outline
from tests.support.stores import lines
from tests.support.vision import picture

TEXTS = ["Café “quoted”\u2028next\x85line", "日本語 🙂"]


def texts(chat):
    return [message.text for message in chat.messages]


def several(count):
    return [chatgpt_chain(f"q{n}", f"a{n}", chat_id=f"c{n}") for n in range(count)]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n\n" + text.replace("\n", "\n \n") + "\n\x1a").encode(),
        lambda text: f"// saved by hand\n```json\n{text}\n```\n".encode(),
        lambda text: (text[:-1] + "," + text[-1]).encode(),
    ],
)
@pytest.mark.parametrize("layout", ["json", "jsonl"])
def test_however_it_was_saved_it_reads_the_same(bring, save, layout):
    if layout == "json":
        text = json.dumps(chatgpt_chain(*TEXTS), ensure_ascii=False, indent=2)
    else:
        text = "\n".join(json.dumps(line, ensure_ascii=False) for line in pi_session(*TEXTS))
    result, (chat,) = bring(save(text), name="wrong.txt")
    assert (texts(chat), result.skipped) == (TEXTS, 0)
    wide = b"\0" in save(text)
    assert [each[:18] for each in result.warnings] == ["Files read as UTF-"] * wide


def test_windows_1252_and_half_an_emoji(bring):
    result, (chat,) = bring(b'[{"role": "user", "content": "caf\xe9 \x93x\x94 \\ud83d"}]')
    assert texts(chat) == ["café “x” \ud83d"]
    assert result.warnings[0].startswith("Files read as Windows-1252: 1 (")


def test_an_accent_after_pages_of_ascii_is_read(bring):
    text = "word " * 9000 + "café"
    raw = json.dumps([{"role": "user", "content": text}], ensure_ascii=False).encode("cp1252")
    result, (chat,) = bring(raw)
    assert texts(chat) == [text] and "read as Windows-125" in result.warnings[0]


def test_a_damaged_character_late_in_a_file_is_reported(bring):
    words = "word " * 110_000
    text = json.dumps([{"role": "user", "content": words + "\ud83d."}], ensure_ascii=False)
    result, (chat,) = bring(text.encode("utf-16", "surrogatepass"))
    assert texts(chat) == [words + "�."] and "damaged characters" in result.warnings[1]


def test_bad_and_cut_off_lines_are_counted_and_the_rest_is_kept(bring):
    header, first, second = lines(*pi_session("Q", "A")).split(b"\n")
    result, (chat,) = bring(b"\n".join([header, b"junk", first[:-9], first, second, second[:-9]]))
    assert (texts(chat), result.skipped) == (["Q", "A"], 3)
    assert "not valid JSON: 2" in result.warnings[0] and "line 2;" in result.warnings[0]
    assert "cut off: 1" in result.warnings[1] and "line 6" in result.warnings[1]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_damaged_chat_in_an_array_stops_no_other(bring, indent):
    text = json.dumps(several(4), indent=indent).replace('"q1"', '"q1" oops')
    result, chats = bring(text[: text.index("a3")].encode())
    assert ([texts(chat) for chat in chats], result.skipped) == ([["q0", "a0"], ["q2", "a2"]], 2)


def test_a_chat_is_never_imported_in_part(bring):
    result, chats = bring(lines(turns("one", "two"), turns("three", "four"))[:-8])
    assert ([texts(chat) for chat in chats], result.skipped) == ([["one", "two"]], 1)


def test_a_stray_record_swallows_no_chats(bring):
    _, chats = bring([{"user_name": "x"}, *several(2)])
    assert len(chats) == 2


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b"", "empty.*ChatGPT, Claude.ai"),
        (b"[]", "empty"),
        (b'Notes\non the\nformat:\n{"role": "user", "content": "x"}\n', "plain text.*ShareGPT"),
        (picture(size=(1, 1)), "binary data"),
        (b"<!doctype html><p>", "HTML"),
        (b'{"name": "x", "mapping": {"a": 1}}', "JSON with the keys name, mapping"),
        (b'{"title": "x", "mapping": {"a": {"mess', "cut off"),
        (b"PK\x03\x04 and no more", "zip is damaged"),
        (b"[" * 100_000, "JSON that is not valid"),
    ],
    ids=range(9),
)
def test_an_unknown_file_is_described(bring, content, found):
    with pytest.raises(InputError, match=f"export.json.*{found}"):
        bring(content)


def test_one_bad_file_stops_no_other_but_a_missing_one_stops_all(store, tmp_path):
    (good := tmp_path / "good").write_bytes(lines(turns("Q")))
    (bad := tmp_path / "bad").write_text("words")
    with pytest.raises(InputError, match=r"Cannot read .*missing"):
        import_paths(store, [good, tmp_path / "missing"])
    assert store.chat_ids() == set()
    result = import_paths(store, [bad, good])
    assert (result.imported, result.skipped) == (1, 1)
    assert "plain text" in result.warnings[0]


def test_a_folder_is_searched_and_progress_is_reported(store, tmp_path):
    (folder := tmp_path / "chats" / "deep").mkdir(parents=True)
    (folder / "a.jsonl").write_bytes(lines(*pi_session("Q")))
    (folder / "b.zip").write_bytes(zipped({"c.json": lines(several(2))}))
    (folder / "settings.json").write_text('{"theme": "dark"}')
    events = []
    result = import_paths(store, [folder.parent], events.append)
    assert (result.imported, result.skipped) == (3, 0)
    assert result.warnings == [
        "Other files passed over because kvchat does not know their format: 1 (settings.json)."
    ]
    assert events[0].total == sum(path.stat().st_size for path in folder.iterdir())


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def test_a_split_export_in_a_nested_zip_from_a_pipe(store):
    first, second = several(2)
    inner = {
        "export_manifest.json": '{"logical_files": {}}',
        "conversations-000.json": lines([first]),
        "conversations-001.json": lines([second]),
        "shared_conversations.json": '[{"id": "c0", "title": "x"}]',
        "file-abc-upload.json": lines(turns("a data set that was uploaded")),
    }
    outer = zipped({"User Online Activity/Conversations_1-chatgpt-0001.zip": zipped(inner)})
    result = import_paths(store, [Pipe(outer)])
    assert (result.imported, result.warnings) == (2, [])


def test_zips_that_expand_or_nest_too_far_are_refused(bring, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 100_000)
    part = zipped({"a.json": " " * 60_000})
    for bomb in (zipped({"a.json": " " * 200_000}), zipped({"1.zip": part, "2.zip": part})):
        with pytest.raises(InputError, match=r"expands to.*limit is 100 kB"):
            bring(bomb)
    with pytest.raises(InputError, match="nests zips"):
        bring(zipped({"3.zip": zipped({"2.zip": zipped({"1.zip": part})})}))
    with pytest.raises(InputError, match="unusual way"):
        bring(zipped({"a.json": "[]"}, zipfile.ZIP_BZIP2))


def test_a_record_past_the_limit_is_refused(bring, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD_CHARACTERS", 100_000)
    with pytest.raises(InputError, match="record of over 100 kB"):
        bring([chatgpt_chain("x" * 300_000)])


def test_a_newer_export_adds_only_what_is_new(bring, store):
    _, (chat,) = bring(chatgpt_chain("Q", "A", "Q2", "cut o"))
    again, _ = bring(chatgpt_chain("Q", "A", "Q2", "cut o"))
    assert (again.imported, again.skipped, again.chat_ids) == (0, 1, [chat.chat.id])
    store.update_chat(chat.chat.id, title="Mine")
    store.add_messages(chat.chat.id, [Message("mine", chat.messages[1].id, "user", "local")])
    result, (chat,) = bring(chatgpt_chain("Q", "A", "Q2", "cut off", "Q3") | {"update_time": 1e9})
    assert outline(chat)[3:] == [
        (3, "assistant", "cut o"),
        (2, "user", "local"),
        (3, "assistant", "cut off"),
        (4, "user", "Q3"),
    ]
    assert (result.imported, chat.chat.title, active(chat).id) == (1, "Mine", "mine")


def test_ids_never_change_between_versions(bring):
    _, chats = bring(chatgpt_chain("Q", "A"), {"messages": turns("Q", "A")})
    assert [(chat.chat.id, active(chat).id) for chat in chats] == [
        ("c23f740252de", "9bbc108e3bc9"),
        ("f1432bcc9a4f", "9a9ff5f07b88"),
    ]


def test_loops_are_cut_open(bring):
    nodes = {key: (parent, gpt("user", key)) for key, parent in ["ab", "ba", "cb", "dd"]}
    result, (chat,) = bring(chatgpt(**nodes))
    assert outline(chat) == [(0, "user", "a"), (1, "user", "b"), (2, "user", "c"), (0, "user", "d")]
    assert result.warnings == ["Loops of parent links cut open: 2."]


def test_a_chain_100_000_deep_with_children_listed_first(bring):
    nodes = {f"n{n}": (f"n{n - 1}", None if n % 20 else gpt("user", "x")) for n in range(100_000)}
    _, (chat,) = bring(chatgpt(**dict(reversed(nodes.items()))))
    assert outline(chat)[-1] == (4999, "user", "x")


@pytest.mark.parametrize("wrap", [lambda chats: chats, lambda chats: {"conversations": chats}])
def test_memory_does_not_grow_with_the_file(store, tmp_path, wrap):
    path = tmp_path / "large.json"
    path.write_text(json.dumps(wrap([chat | {"unused": "x" * 200_000} for chat in several(300)])))
    tracemalloc.start()
    try:
        assert import_paths(store, [path]).imported == 300
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
