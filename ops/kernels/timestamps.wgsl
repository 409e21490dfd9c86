{#
Scores after Whisper's rules for timestamps, by one workgroup for each row. The rules leave two
runs of tokens: text from `text_from` up to `text_to`, and timestamps from `time_from` up to `time_to`.
#}
{% from "team.wgsl" import reduction %}
const SPACING = 1;
const ZERO = NO_TIMESTAMPS + 1;
const NOTHING = -3.0e38;

{% include "sampled_row.wgsl" %}

fn sum_of(a: f32, b: f32) -> f32 {
  return a + b;
}

{{ reduction("last_place", "i32", "max", 256, 256) }}
{{ reduction("peaks", "vec2<f32>", "max", 256, 256) }}
{{ reduction("total", "f32", "sum_of", 256, 256) }}

fn kernel(group: i32, lane: i32) {
  let row = group;
  find_text(row);
  let prompt = min(i32(load_settings(row, FIRST)), text_length);
  let timed = prompt > 0 && prompt == i32(load_settings(row, FIRST))
    && token_at(max(prompt - 1, 0)) != NO_TIMESTAMPS;
  var place = -1;
  for (var position = prompt + lane; position < text_length; position += THREADS) {
    place = select(place, position, token_at(position) >= ZERO);
  }
  place = last_place(place, lane, lane);

  var text_from = 0;
  var text_to = NO_TIMESTAMPS;
  var time_from = ZERO;
  var time_to = TOKENS;
  if (text_length == prompt) {
    text_to = 0;
    time_to = min(LATEST_START + 1, TOKENS);
  } else if (place >= 0) {
    let is_last = place == text_length - 1;
    let closes = is_last && place > prompt && token_at(max(place - 1, 0)) < ZERO;
    time_from = token_at(place) + select(1, 0, closes);
    text_from = select(0, END_OF_TEXT, closes);
    time_to = select(TOKENS, 0, is_last && !closes);
  }

  // The best text and the best timestamp.
  var best = vec2(NOTHING);
  for (var start = 4 * lane; timed && start < TOKENS; start += 4 * THREADS) {
    let four = load4_scores(row, start);
    for (var n = 0; n < 4; n++) {
      let token = vec2(start + n);
      let left = (token >= vec2(text_from, time_from)) & (token < vec2(text_to, time_to));
      best = select(best, max(best, vec2(four[n])), left & vec2(is_finite(four[n])));
    }
  }
  best = peaks(best, lane, lane);
  var weight = 0.0;
  for (var token = time_from + lane; timed && token < time_to; token += THREADS) {
    let score = load_scores(row, token);
    weight += select(0.0, exp(score - best.y), is_finite(score));
  }
  weight = total(weight, lane, lane);
  if (weight > 0.0 && best.y + log(weight) > best.x) {
    text_to = 0;
  }

  for (var start = 4 * lane; start < TOKENS; start += 4 * THREADS) {
    let four = load4_scores(row, start);
    for (var n = 0; n < 4; n++) {
      let token = start + n;
      let left = (token >= text_from && token < text_to) || (token >= time_from && token < time_to);
      if (token < TOKENS) {
        store(row, token, select(four[n], -infinity(), timed && !left));
      }
    }
  }
}
