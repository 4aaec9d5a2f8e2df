async def test_a_side_question_is_shown_and_then_left_out(start, server):
    async with start() as app:
        await app.say("First")
        gate = server.say_slowly("Because", " of rain.")
        await app.enter("/btw Why?")
        await app.see("side question", "Why?", "Because")
        gate.set()
        await app.rest()
        await app.see("Because of rain.")
        await app.say("Second")
        assert [text for _, text in server.last_prompt] == ["First", "Reply 1.", "Second"]
        assert "rain" not in app.text and "2/2" not in app.text
        assert len(app.chat.conversation.tree) == 6


async def test_alternatives_are_stepped_through_and_one_is_picked(start, server):
    async with start() as app:
        server.say("The red one is best.")
        await app.say("Which?")
        for text in ("The blue one is best.", "Neither of them.", "Ask me later."):
            server.say(text)
        await app.enter("/alternatives")
        await app.see("Branch 1 of 4", "Branch 2 of 4", "differing words")
        await app.press("tab", "tab", "shift+tab")
        await app.see("Branch 3 of 4", "Neither of them.")
        assert "differing words" not in app.text
        await app.press("enter")
        await app.until(lambda: app.path == ["Which?", "Neither of them."])


async def test_words_after_compact_steer_the_summary(start, server):
    async with start() as app:
        for text in ("Tell me all about the dogs of the town. " * 4, "And the cats?"):
            await app.say(text)
        await app.enter("/compact keep the names")
        await app.see("Summarised the older turns")
        assert "keep the names" in server.last_prompt[-1][1]
