// Hugging Face's tokenizer, which is downloaded only by a page that reads or writes text.

import { parse } from "./download.js";
import { attempt, imported } from "./errors.js";

export const tokenizerLibrary = () => imported(import("@huggingface/tokenizers"));

/** @param {Uint8Array} definition A tokenizer.json. */
export async function loadTokenizer(definition) {
  const { Tokenizer } = await tokenizerLibrary();
  const create = () => new Tokenizer(parse(definition), { clean_up_tokenization_spaces: false });
  return attempt("format", "The bundle's tokenizer cannot be read", create);
}
