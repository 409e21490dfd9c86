{#
The best token, or one drawn at random, by one workgroup for each row. Nothing is sorted: top-k and top-p
each find the lowest score that they keep, a byte of it in a pass. The draw then adds Gumbel noise to
what is left and takes the best, so it depends on no order of summing.

Inside `each_token`, `token` is one that is not ruled out, with its `score` and `rank`.
#}
{% macro each_token(first="0", end="TOKENS") %}
  for (var start = {{ first }} + 4 * lane; start < {{ end }}; start += BLOCK) {
    let four = load4_scores(row, start);
    for (var n = 0; n < 4; n++) {
      let token = start + n;
      let score = four[n];
      let rank = rank_of(score);
      if (token < TOKENS && rank >= lowest) {
{{ caller() | indent(4, first=True) }}
      }
    }
  }
{% endmacro %}
const COPIES = 8;  // Of each bin, since most scores fall in a few.
const ALL_THE_MASS = 2147483648.0;

var<workgroup> bins: array<atomic<u32>, 256 * COPIES>;
var<workgroup> cells: array<vec2<u32>, THREADS>;
var<private> lowest: u32;
var<private> peak: f32;
var<private> temperature: f32;

// Ordered as the scores are, with NaN above all.
fn rank_of(score: f32) -> u32 {
  return bitcast<u32>(sort_key(score)) ^ 0x80000000u;
}

fn log_weight(score: f32) -> f32 {
  return (score - peak) / temperature;
}

// Of (rank, token) pairs. Among equals the first token wins.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return select(b, a, a.x > b.x || (a.x == b.x && a.y < b.y));
}

fn added(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(bitcast<u32>(bitcast<f32>(a.x) + bitcast<f32>(b.x)), 0u);
}

{% for combine in ("better", "added") %}
fn all_{{ combine }}(own: vec2<u32>, lane: i32) -> vec2<u32> {
  workgroupBarrier();
  cells[lane] = own;
  for (var half = THREADS / 2; half > 0; half /= 2) {
    workgroupBarrier();
    if (lane < half) {
      cells[lane] = {{ combine }}(cells[lane], cells[lane + half]);
    }
  }
  workgroupBarrier();
  return cells[0];
}

{% endfor %}
// The highest rank such that the tokens from it upwards amount to `amount`. A token counts as
// `scale` times its weight, or as 1 if `scale` is 0.
fn cut_off(amount: u32, scale: f32, row: i32, lane: i32) -> u32 {
  var found = 0u;
  var wanted = amount;
  for (var round = 0u; round < 4u; round++) {
    let shift = 24u - 8u * round;
    for (var copy = 0; copy < COPIES; copy++) {
      atomicStore(&bins[lane * COPIES + copy], 0u);
    }
    workgroupBarrier();
{% call each_token() %}
    if ((rank ^ found) >> shift < 256u) {
      let share = select(u32(exp(log_weight(score)) * scale + 0.5), 1u, scale == 0.0);
      if (share > 0u) {
        atomicAdd(&bins[i32((rank >> shift) & 255u) * COPIES + lane % COPIES], share);
      }
    }
{%- endcall %}
    workgroupBarrier();
    var total = 0u;
    for (var copy = 0; copy < COPIES; copy++) {
      total += atomicLoad(&bins[lane * COPIES + copy]);
    }
    cells[lane].x = total;
    workgroupBarrier();
    var digit = 255u;
    while (digit > 0u && cells[digit].x < wanted) {
      wanted -= cells[digit].x;
      digit--;
    }
    found |= digit << shift;
  }
  return found;
}

fn mixed(seed: u32) -> u32 {
  var x = seed + 0x9e3779b9u;
  x = (x ^ (x >> 16u)) * 0x21f0aaadu;
  x = (x ^ (x >> 15u)) * 0x735a2d97u;
  return x ^ (x >> 15u);
}

fn gumbel(bits: u32) -> f32 {
  let u = min((f32(bits) + 0.5) / 4294967296.0, 0.99999994);
  // The rare tokens win by the smallest draws, where log(1 - u) would have no digits left.
  return -log(select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < 0.01));
}

fn kernel(group: i32, lane: i32) {
  let row = group;
  temperature = load_settings(row, TEMPERATURE);
  lowest = rank_of(-infinity()) + 1u;
  var own = vec2(0u);
{% if has_peaks %}
  for (var block = lane; block < BLOCKS; block += THREADS) {
    own = better(own, vec2(bitcast<u32>(load_peaks(row, block)) ^ 0x80000000u, u32(block)));
  }
  let first = BLOCK * i32(all_better(own, lane).y);
  own = vec2(0u);
{% endif %}
{% call each_token(*("first", "min(first + BLOCK, TOKENS)") if has_peaks else ()) %}
    own = better(own, vec2(rank, u32(token)));
{%- endcall %}
  var best = all_better(own, lane);
  peak = load_scores(row, i32(best.y));

  if (load_settings(row, TEMPERATURE) > 0.0) {
    if (load_settings(row, TOP_K) > 0.0) {
      let kept = cut_off(u32(load_settings(row, TOP_K)), 0.0, row, lane);
      lowest = max(lowest, kept);
    }
    if (load_settings(row, TOP_P) < 1.0) {
      var mass = 0.0;
{% call each_token() %}
    mass += exp(log_weight(score));
{%- endcall %}
      let total = bitcast<f32>(all_added(vec2(bitcast<u32>(mass), 0u), lane).x);
      let amount = max(u32(load_settings(row, TOP_P) * ALL_THE_MASS), 1u);
      let kept = cut_off(amount, ALL_THE_MASS / total, row, lane);
      lowest = max(lowest, kept);
    }
    let seed = mixed(mixed(u32(load_settings(row, SEED_HIGH))) ^ u32(load_settings(row, SEED_LOW)));
    let stream = mixed(seed ^ u32({{ whole or "load_ends(row, 1) + 1" }}));
    own = vec2(0u);
{% call each_token() %}
    if (score == peak || exp(log_weight(score)) >= load_settings(row, MIN_P)) {
      let noisy = log_weight(score) + gumbel(mixed(mixed(u32(token)) ^ stream));
      own = better(own, vec2(rank_of(noisy), u32(token)));
    }
{%- endcall %}
    best = all_better(own, lane);
  }
  if (lane == 0) {
    store(row, 0, select(NO_TOKEN, i32(best.y), is_finite(peak)));
  }
}
