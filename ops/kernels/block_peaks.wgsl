{# The highest sort key in each BLOCK of a row's scores, so that no workgroup need read them all. #}
{% import "team.wgsl" as team %}
const SPACING = 1;

{{ team.reduction("highest", "i32", "max", THREADS, THREADS) }}
fn kernel(group: i32, lane: i32) {
  let row = group / BLOCKS;
  let start = min(group % BLOCKS * BLOCK + 4 * lane, (TOKENS - 1) / 4 * 4);
  let four = load4_scores(row, start);
  var peak = sort_key(four.x);
  for (var n = 1; n < 4; n++) {
    if (start + n < TOKENS) { peak = max(peak, sort_key(four[n])); }
  }
  peak = highest(peak, lane, lane);
  if (lane == 0) {
    store(row, group % BLOCKS, peak);
  }
}
