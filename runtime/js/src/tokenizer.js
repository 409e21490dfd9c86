// Hugging Face's tokenizer, which is downloaded only by a page that reads or writes text.

import { parse } from "./download.js";
import { attempt, imported } from "./errors.js";

export const tokenizerLibrary = () => imported(import("@huggingface/tokenizers"));

/** @param {Uint8Array} definition A tokenizer.json. */
export async function loadTokenizer(definition) {
  const { Tokenizer } = await tokenizerLibrary();
  const create = () => {
    const file = parse(definition);
    // The library does not look in the file for a WordLevel model's unknown token.
    const settings = { clean_up_tokenization_spaces: false, unk_token: file.model.unk_token };
    return new Tokenizer(file, settings);
  };
  return attempt("format", "The bundle's tokenizer cannot be read", create);
}
