{#
Logits after the biases, penalties, bans and mask. A workgroup has BLOCK tokens of the vocabulary, and first goes
through the history to mark those of them that have come before.
#}
const SEEN = 1u;
const WOULD_REPEAT = 2u;
const WRITTEN = 4u;  // Once for each time that it is in the reply.

{% include "sampled_row.wgsl" %}

var<workgroup> marks: array<atomic<u32>, BLOCK>;
var<workgroup> added: array<f32, BLOCK>;

// Whether the token at `position` follows the same `count` tokens as the next one will.
fn follows_the_end(position: i32, count: i32) -> bool {
  var same = position >= count;
  for (var back = 1; same && back <= count; back++) {
    same = token_at(position - back) == token_at(text_length - back);
  }
  return same;
}

fn kernel(group: i32, lane: i32) {
  let row = group / BLOCKS;
  let first = group % BLOCKS * BLOCK;
  find_text(row);
  let penalty = load_settings(row, REPETITION_PENALTY);
  let ngram = i32(load_settings(row, NO_REPEAT_NGRAM_SIZE));
  let presence = load_settings(row, PRESENCE_PENALTY);
  let frequency = load_settings(row, FREQUENCY_PENALTY);
  let reply_start = i32(load_settings(row, FIRST));
  for (var n = 0; n < 4; n++) {
    atomicStore(&marks[4 * lane + n], 0u);
    added[4 * lane + n] = 0.0;
  }
  workgroupBarrier();
{% if PAIRS %}
  for (var pair = lane; pair < min(i32(load_settings(row, BIASES)), PAIRS); pair += THREADS) {
    let place = i32(load_biases(row, 2 * pair)) - first;
    if (place >= 0 && place < BLOCK) {
      added[place] = load_biases(row, 2 * pair + 1);
    }
  }
{% endif %}
  if (penalty != 1.0 || ngram > 0 || presence != 0.0 || frequency != 0.0) {
    for (var position = lane; position < text_length; position += THREADS) {
      let place = token_at(position) - first;
      if (place >= 0 && place < BLOCK) {
        let repeats = ngram > 0 && follows_the_end(position, ngram - 1);
        atomicOr(&marks[place], SEEN | select(0u, WOULD_REPEAT, repeats));
        atomicAdd(&marks[place], select(0u, WRITTEN, position >= reply_start));
      }
    }
  }
  workgroupBarrier();

  let banned = i32(load_settings(row, BANNED))
    | select(0, AT_FIRST, text_length == reply_start)
    | select(0, UNTIL_LONG_ENOUGH, text_length < i32(load_settings(row, LONG_ENOUGH)));
  for (var place = lane; place < min(BLOCK, TOKENS - first); place += THREADS) {
    let mark = atomicLoad(&marks[place]);
    var score = load_logits(row, first + place) + added[place];
    if ((mark & SEEN) != 0u && is_finite(score)) {
      score = select(score / penalty, score * penalty, score < 0.0);
    }
    score -= select(0.0, presence + frequency * f32(mark / WRITTEN), mark >= WRITTEN);
    var is_out = (mark & WOULD_REPEAT) != 0u || (load_bans(first + place) & banned) != 0;
{% if has_mask %}
    if (load_settings(row, MASKED) != 0.0) {
      is_out |= ((load_mask(row, (first + place) / 32) >> u32(place % 32)) & 1) == 0;
    }
{% endif %}
    store(row, first + place, select(score, -infinity(), is_out));
  }
}
