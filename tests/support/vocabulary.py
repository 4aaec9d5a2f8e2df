"""A byte-level BPE vocabulary small enough to write down. Each of WORDS is one token."""

import itertools

import gguf

_TEXT = """
about above across after again air all almost along also always among and animal another answer
any apple are area around ask away back because been before began begin being below best better
between big bird black blue boat body book both branch bread bridge bring build but cache call came
can capital car care carry change chat child city clear close cloud cold colour come could country
cut dark day deep did different does dog done door down draw during each early earth east easy eat
end enough even ever every example eye face fact fall family far farm fast father few field file
find fire first fish five follow food for forest form found four friend from front full game garden
gave give glass gold good great green ground group grow had half hand happy hard has have head hear
heart heavy hello help her here high hill him his hold home horse hot hour house how idea important
into iron island its just keep kind king know lake land large last late learn leave left letter
life light like line list little live long look made make man many map may mean message might mile
mind model money moon more morning most mother mountain move much music must name near need never
new next night north not nothing now number ocean off often old once one only open order other our
out over own page paper part people picture piece place plan plant play please point power put
question quick quiet rain read ready real red reply rest right river road rock room round run said
same saw say school sea second see seem sentence set she ship short should show side simple since
sleep slow small snow some song soon sound south space stand star start state step still stone stop
story street strong study such summer sun table take talk tell than that the their them then there
these they thing think this those thought three through time together too top town tree true try
turn two under until use very voice wait walk wall want warm was watch water way weather well went
were west what when where which while white who whole why will wind window winter with without wood
word work world would write year yellow yes you young your
"""
WORDS = tuple(_TEXT.split())
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_SHORT_WORDS = ("a", "an", "as", "at", "be", "by", "do", "in", "is", "it", "me", "of", "on", "to")
_ROLES = ("assistant", "user", "system")


def _byte_symbols():
    """BPE spells each byte as a visible character: itself if it is one, or else a spare."""
    spare = itertools.count(256)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


_BYTES = _byte_symbols()
SPACE, _NEWLINE = _BYTES[ord(" ")], _BYTES[ord("\n")]
# A word grows from its space, letter by letter, so no merge ever takes a letter from another.
_SPELLINGS = [*(SPACE + word for word in WORDS + _SHORT_WORDS), _NEWLINE * 2, *_ROLES]
_PREFIXES = list(dict.fromkeys(s[:end] for s in _SPELLINGS for end in range(2, len(s) + 1)))
TOKENS = (*CONTROL_TOKENS, *_BYTES, *_PREFIXES)


def add_vocabulary(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in CONTROL_TOKENS else kinds.NORMAL for t in TOKENS])
    writer.add_token_merges([f"{prefix[:-1]} {prefix[-1]}" for prefix in _PREFIXES])
    writer.add_bos_token_id(TOKENS.index("<|endoftext|>"))
    writer.add_eos_token_id(TOKENS.index("<|im_end|>"))
    writer.add_add_bos_token(False)
