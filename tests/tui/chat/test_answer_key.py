from tests.support.chats import tiny
from tests.support.driver import running_app
from tests.support.puppet import ANSWER, pondering_model


async def test_the_key_is_offered_during_reasoning_and_gets_the_answer(home):
    flags = tiny(model=str(pondering_model()), max_tokens=8000, temperature=0)
    async with running_app(home, flags) as app:
        await app.enter("Why?")
        await app.see("F4 answer now")
        await app.press("f4")
        await app.see(ANSWER, "● saved")
        assert "answer now" not in app.text
        assert app.chat.conversation.leaf.reasoning.startswith("Hmm. ")
        await app.enter("/answer")
        await app.see("No reply is under way.")
