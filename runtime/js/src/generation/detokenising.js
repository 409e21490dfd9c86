// Tokens to text, a piece at a time, as wgtorch/tasks/generation/detokenising.py does it.

/** The tokens that an unfinished character can span. */
const MOST_HELD = 3;
/** What `clean_up_tokenization_spaces` takes the spaces from, in its order. */
const SPACED = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/** @param {string} text */
const wholeOf = (text) => text.replace(/\ufffd+$/, "");

/**
 * Each character as soon as it is whole, so a text that is cut off loses none.
 * @param {(tokens: number[]) => string} decode @param {AsyncIterable<number>} tokens
 * @param {number[]} ends @param {number[]} prompt
 */
export async function* stream(decode, tokens, ends, prompt) {
  // A token's text can depend on those before it, so each piece is decoded after the last.
  let [shown, fresh] = [[...prompt], /** @type {number[]} */ ([])];
  while (fresh.length < MOST_HELD && decode(shown).endsWith("\ufffd")) {
    fresh.unshift(...shown.splice(-1));
  }
  const freshText = () => decode([...shown, ...fresh]).slice(decode(shown).length);
  let sent = fresh.length && wholeOf(freshText()).length;
  for await (const token of tokens) {
    if (ends.includes(token)) continue;
    fresh.push(token);
    const text = freshText();
    const piece = wholeOf(text).slice(sent);
    sent += piece.length;
    if (text && text === wholeOf(text)) [shown, fresh, sent] = [fresh, [], 0];
    if (piece) yield piece;
  }
}

/** Without the spaces before punctuation and contractions. @param {string} text */
export const clean = (text) => SPACED.reduce((all, old) => all.replaceAll(old, old.trim()), text);

/** The same, wherever the pieces divide. @param {AsyncGenerator<string, void>} pieces */
export const cleaned = (pieces) => SPACED.reduce(withoutSpace, pieces);

/** @param {AsyncGenerator<string, void>} pieces @param {string} old */
async function* withoutSpace(pieces, old) {
  let held = "";
  for await (const piece of pieces) {
    const parts = (held + piece).split(old);
    const rest = parts.pop() ?? "";
    for (held = old.slice(0, -1); !rest.endsWith(held); ) held = held.slice(0, -1);
    const ready = [...parts, rest.slice(0, rest.length - held.length)].join(old.trim());
    if (ready) yield ready;
  }
  if (held) yield held;
}
