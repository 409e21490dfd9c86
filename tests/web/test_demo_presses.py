"""Each press does one thing, nothing typed is lost, and what matters stays in view."""

import pytest
from playwright.sync_api import expect

from tests.operators.variable import size
from tests.tasks import programs
from tests.web.visiting import HOLD, on_a_phone, resized, scores, settle, visit

ARABIC = "مرحبا wgtorch بك"


@pytest.fixture(scope="module")
def chat(site):
    return site.publish("short-chat", programs.reciter(context=64))


def test_a_full_context_is_explained_and_the_conversation_is_kept(page, chat):
    bubbles = page.locator("#messages li")
    with on_a_phone(page):
        visit(page, chat)
        page.fill("#message", f"{ARABIC} ")
        page.dblclick("#send")
        expect(bubbles.last).to_have_attribute(
            "data-note", "The context is full. Start a new chat."
        )
        assert (
            page.evaluate("messages.scrollHeight - messages.scrollTop - messages.clientHeight") < 1
        )
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    said = bubbles.all_text_contents()
    assert said[0] == ARABIC
    assert page.is_hidden("#attach-choose")
    expect(bubbles.first).to_have_css("direction", "rtl")
    page.fill("#message", "More")
    page.press("#message", "Enter")
    expect(page.locator("#error")).to_contain_text("The context is full")

    page.evaluate(f"import('{chat}demo/page.js').then((p) => p.session.model.device.destroy())")
    expect(page.locator("h1")).to_have_text("The model has stopped")
    expect(bubbles.first).to_be_visible()
    with page.expect_navigation():
        page.click("#retry")
    settle(page)
    assert (bubbles.all_text_contents(), page.input_value("#message")) == (said, "More")
    page.click("#forget")
    expect(bubbles).to_have_count(0)


def test_a_press_that_was_meant_for_stop_sends_nothing(page, chat):
    visit(page, chat)
    page.evaluate(HOLD)
    page.fill("#message", "Hello")
    page.click("#send")
    page.fill("#message", "A draft")
    page.hover("#send:text-is('Stop')")
    page.mouse.down()
    # This press comes just after the reply's end. The mouse's began before it.
    page.evaluate("""async () => {
        release();
        await new Promise((done) => new MutationObserver(done).observe(send, { childList: true }));
        send.click();
        await new Promise((done) => setTimeout(done, 600));
    }""")
    page.mouse.up()
    settle(page)
    assert page.locator("#messages li").count() == 2
    assert page.input_value("#message") == "A draft"


def test_enter_while_busy_runs_next(page, site):
    visit(page, site.publish("busy", programs.sentiment()))
    page.evaluate(HOLD)
    for text in ("good", "bad bad"):
        page.fill("#text", text)
        page.press("#text", "Enter")
    page.evaluate("release()")
    settle(page)
    assert scores(page)[0] == ("sad", "88.1%")


def test_a_text_is_run_once_stopped_and_kept(page, site):
    visit(page, url := site.publish("stopped", programs.embedder(8)))
    page.evaluate(HOLD)
    page.fill("#text", text := "good\nbad\ngood bad")
    page.dblclick("#read")
    page.click("#stop")
    page.evaluate("release()")
    settle(page)
    assert (scores(page), page.text_content("#result-note")) == ([], "Stopped.")
    expect(page.locator("#read")).to_be_focused()
    page.evaluate(f"import('{url}demo/page.js').then((p) => p.session.model.device.destroy())")
    expect(page.locator("h1")).to_have_text("The model has stopped")
    assert page.is_visible("#text")
    with page.expect_navigation():
        page.click("#retry")
    settle(page)
    assert page.input_value("#text") == text


def test_many_spans_leave_the_text_and_run_in_view(page, site):
    visit(page, site.publish("many-names", programs.names(size("length", 1, 64, 5))))
    page.fill("#text", "Ann " * 28)
    page.press("#text", "Enter")
    settle(page)
    assert len(scores(page)) == 28
    for width, height in ((1366, 768), (375, 667)):
        with resized(page, width, height):
            for part in ("#marked", "#read"):
                expect(page.locator(part)).to_be_in_viewport(ratio=1)
