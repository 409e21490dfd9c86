{#
A few rows of A times a weight that has a row for each column of the result. Each weight is read
once, straight into registers, so the time is that of the memory.

K is taken a chunk at a time: 16 bytes of levels, or four floats. The MEMBERS invocations of a team
take the chunks in turn, and each keeps tile.rows x tile.columns sums. Only ALONG members are
neighbouring lanes. The next lanes belong to other teams, which want the same elements of A, and
that matters because A takes up to eight loads for each load of weights.

For one row it can do its neighbours' work too. A gated layer has a second weight, `_up`, whose sums
multiply the first's `activation`. An RMS norm of A is one factor, so it waits until the end.
#}
{% set rows, columns, depth = range(tile.rows), range(tile.columns), range(tile.depth) %}
{% set weights = ["", "_up"][:tile.weights] %}
{% set step_chunks = tile.members * tile.depth %}
{% set quads = chunk // 4 %}
const ALONG = {{ tile.along }}u;
const TEAMS = {{ tile.teams }}u;
const MEMBERS = {{ tile.members }};
const WIDTH = {{ tile.width }}u;
const RESULTS = {{ tile.results }};
{% if tile.members > 1 %}
const PITCH = {{ tile.pitch }};  // Odd, so that neighbouring sums fall in different banks.

var<workgroup> partial: array<f32, {{ tile.scratch }}>;
{% endif %}
{% if tile.subgroup %}
var<private> subgroup_lane: i32;
var<private> subgroup_width: i32;
{% endif %}

{% include "weight_rows.wgsl" %}

fn fetch_a(m: i32, quad: i32) -> vec4<f32> {
{% if QUADS % quads %}
  return select(vec4(0.0), load4_a(0, m, 4 * min(quad, QUADS - 1)), quad < QUADS);
{% else %}
  return load4_a(0, m, 4 * quad);
{% endif %}
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

{% if tile.looped %}
{% import "matvec_batch.wgsl" as batch with context %}
{{ batch.packed_declarations() if tile.packed }}
{% endif %}
{# What `emit` takes: the sum for each weight, then the squares. `form` wraps each. #}
{% macro own_sums(r, c, form="%s") %}{% for w in weights %}{{ form % ("sum%s%d_%d" % (w, r, c)) }}{{ ", " if not loop.last }}{% endfor %}{{ ", " ~ form % "squares" if tile.normed }}{% endmacro %}
{% macro folded_sums(item, count) %}{% for w in weights %}fold({{ item }} + {{ loop.index0 }} * RESULTS, 0, 1, {{ count }}){{ ", " if not loop.last }}{% endfor %}{{ ", fold(%d, 0, 1, %s)" % (tile.sums - 1, count) if tile.normed }}{% endmacro %}
{% macro share_sums() %}
{% for w in weights %}{% set first = loop.index0 * tile.results %}{% for r in rows %}{% for c in columns %}
  partial[({{ first + r * tile.width + c * tile.teams }} + team) * PITCH + member] = sum{{ w }}{{ r }}_{{ c }};
{% endfor %}{% endfor %}{% endfor %}
{% if tile.normed %}
  if (team == 0) { partial[{{ tile.sums - 1 }} * PITCH + member] = squares; }
{% endif %}
{% endmacro %}
fn kernel(group: i32, lane: i32) {
{% set tiles_down = (M + tile.rows - 1) // tile.rows %}
  let first_row = i32(u32(group) % {{ tiles_down }}u) * {{ tile.rows }};
  let first_column = i32(u32(group) / {{ tiles_down }}u * WIDTH);
  let team = i32(u32(lane) / ALONG % TEAMS);
  let member = i32(u32(lane) / (ALONG * TEAMS) * ALONG + u32(lane) % ALONG);
  // Rows and columns past the edge repeat the last one, and are never stored.
{% for r in rows %}
  let row{{ r }} = {{ ("min(first_row + %d, M - 1)" if M % tile.rows else "first_row + %d") % r }};
{% endfor %}
{% if EXPERTS is defined %}
  let first_weight = N * checked_index(load_experts(first_row), EXPERTS, true);
{% endif %}
{% for c in columns %}
  let column{{ c }} = {{ "first_weight + " if EXPERTS is defined }}{{ ("min(first_column + team + %d, N - 1)" if N % tile.width else "first_column + team + %d") % (c * tile.teams) }};
{% endfor %}
{% for w in weights %}{% for r in rows %}{% for c in columns %}
  var sum{{ w }}{{ r }}_{{ c }} = 0.0;
{% endfor %}{% endfor %}{% endfor %}
{% if tile.normed %}
  var squares = 0.0;
{% endif %}

  for (var step = 0; step < {{ (CHUNKS + step_chunks - 1) // step_chunks }}; step++) {
    let first = step * {{ step_chunks }} + member;
{% if 0 < CHUNKS % step_chunks < tile.members %}
    if (first >= CHUNKS) { break; }
{% endif %}
    // Every load of a step is started before any is used.
{% for d in depth %}
    let chunk{{ d }} = {{ ("min(first + %d * MEMBERS, CHUNKS - 1)" if d and CHUNKS % step_chunks else "first + %d * MEMBERS") % d }};
{% for w in weights %}{% for c in columns %}
{% if bits %}
    let held{{ w }}{{ d }}_{{ c }} = load4_words{{ w }}(column{{ c }}, 4 * chunk{{ d }});
    let scale{{ w }}{{ d }}_{{ c }} = load_scales{{ w }}(column{{ c }}, i32(u32(chunk{{ d }}) / {{ group // chunk }}u));
{% else %}
    let held{{ w }}{{ d }}_{{ c }} = load4_b{{ w }}(column{{ c }}, 4 * chunk{{ d }});
{% endif %}
{% endfor %}{% endfor %}
{% endfor %}
{% if tile.looped %}
{{ batch.add_chunk(rows, columns) }}
{% endif %}
{% for d in depth if not tile.looped %}
{% set if_inside = "select(%%s, %%s, first + %d * MEMBERS < CHUNKS)" % d if d and CHUNKS % step_chunks else "%.0s%s" %}
    {
{% for w in weights %}{% for r in rows %}{% for c in columns %}
      var part{{ w }}{{ r }}_{{ c }} = {{ "0.0" if bits else "sum%s%d_%d" % (w, r, c) }};
{% endfor %}{% endfor %}{% endfor %}
{% if tile.normed %}
      var more_squares = squares;
{% endif %}
{% for q in range(quads) %}
{% set quad = "%d * chunk%d + %d" % (quads, d, q) %}
{% for r in rows %}
      var a{{ q }}_{{ r }} = fetch_a(row{{ r }}, {{ quad }});
{% endfor %}
{% if tile.normed %}
      more_squares = add_dot(more_squares, a{{ q }}_0, a{{ q }}_0);
{% if gain %}
      a{{ q }}_0 *= load4_gain(0, 0, 4 * {{ ("min(%s, QUADS - 1)" if QUADS % quads else "(%s)") % quad }});
{% endif %}
{% endif %}
{% for w in weights %}{% for c in columns %}
{% set held = "held%s%d_%d" % (w, d, c) %}
      let b{{ w }}{{ q }}_{{ c }} = {{ "levels%d(%s[%d])" % (q % (quads // 4), held, q // (quads // 4)) if bits else held }};
{% for r in rows %}
      part{{ w }}{{ r }}_{{ c }} = add_dot(part{{ w }}{{ r }}_{{ c }}, a{{ q }}_{{ r }}, b{{ w }}{{ q }}_{{ c }});
{% endfor %}
{% endfor %}{% endfor %}
{% endfor %}
{% for w in weights %}{% for r in rows %}{% for c in columns %}
{% set sum, part = "sum%s%d_%d" % (w, r, c), "part%s%d_%d" % (w, r, c) %}
      {{ sum }} = {{ if_inside % (sum, "fma(%s, scale%s%d_%d, %s)" % (part, w, d, c, sum) if bits else part) }};
{% endfor %}{% endfor %}{% endfor %}
{% if tile.normed %}
      squares = {{ if_inside % ("squares", "more_squares") }};
{% endif %}
    }
{% endfor %}
  }

{% if tile.members == 1 %}
{% for r in rows %}{% for c in columns %}
  emit(first_row, first_column, {{ r * tile.width + c * tile.teams }} + team, {{ own_sums(r, c) }});
{% endfor %}{% endfor %}
{% elif tile.subgroup %}
  // The workgroup is one team. Where it is also one subgroup, workgroup memory goes unused.
{% set totals = "vec%d" % (tile.weights + tile.normed) if tile.weights + tile.normed > 1 else "f32" %}
  let is_divided = subgroupAdd(1) != MEMBERS;
  var totals = {{ totals }}(0.0);
{% for r in rows %}{% for c in columns %}
  totals = select(totals, {{ totals }}({{ own_sums(r, c, "subgroupAdd(%s)") }}), lane == {{ r * tile.columns + c }});
{% endfor %}{% endfor %}
  if (is_divided) {
{{ share_sums() | indent(2, first=True) }}  }
  workgroupBarrier();
  if (lane < RESULTS) {
    if (is_divided) { totals = {{ totals }}({{ folded_sums("lane", "MEMBERS") }}); }
    emit(first_row, first_column, lane, {% for n in range(tile.weights + tile.normed) %}totals{{ "[%d]" % n if loop.length > 1 }}{{ ", " if not loop.last }}{% endfor %});
  }
{% else %}
{{ share_sums() }}
  workgroupBarrier();
{% if tile.shares < tile.members %}
  // A large team's sums are first folded into a few shares.
  if (lane < {{ tile.sums * tile.shares }}) {
    let item = i32(u32(lane) % {{ tile.sums }}u);
    let share = i32(u32(lane) / {{ tile.sums }}u);
    partial[item * PITCH + share] = fold(item, share, {{ tile.shares }}, {{ (tile.members + tile.shares - 1) // tile.shares }});
  }
  workgroupBarrier();
{% endif %}
  for (var item = lane; item < RESULTS; item += THREADS) {
    emit(first_row, first_column, item, {{ folded_sums("item", tile.shares) }});
  }
{% endif %}
}
{% if tile.members > 1 %}

fn fold(item: i32, first: i32, step: i32, count: i32) -> f32 {
  var total = 0.0;
  for (var n = 0; n < MEMBERS; n++) {
    if (n == count) { break; }
    if (n * step + first < MEMBERS) { total += partial[item * PITCH + n * step + first]; }
  }
  return total;
}
{% endif %}
{% if tile.weights > 1 %}

fn activated(a: f32) -> f32 {
  return {{ activation }};
}
{% endif %}

fn emit(first_row: i32, first_column: i32, item: i32, {% for w in weights %}sum{{ w }}: f32{{ ", " if not loop.last }}{% endfor %}{{ ", squares: f32" if tile.normed }}) {
  let m = first_row + i32(u32(item) / WIDTH);
  let n = first_column + i32(u32(item) % WIDTH);
{% set scaled = "(%s * scale)" if tile.normed else "%s" %}
{% if tile.normed %}
  let scale = inverseSqrt(squares / f32(K) + {{ literal(eps) }});
{% endif %}
  if ({{ "m < M" if M % tile.rows else "true" }} && {{ "n < N" if N % tile.width else "true" }}) {
{% if tile.packed %}
    var total = sum;
    if (!is_finite(sum)) { total = in_f32(m, n); }
    store(0, m, n, total);
{% else %}
    store(0, m, n, {{ "activated(%s) * %s" % (scaled % "sum", scaled % "sum_up") if tile.weights > 1 else scaled % "sum" }});
{% endif %}
  }
}
