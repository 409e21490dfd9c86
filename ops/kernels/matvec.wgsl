{#
A few rows of A times a weight that has a row for each column of the result. Each weight is read
once, straight into registers, so the time is that of the memory.

K is taken a chunk at a time: 16 bytes of levels, or four floats. The MEMBERS invocations of a team
take the chunks in turn, and each keeps tile.rows x tile.columns sums. Only ALONG members are
neighbouring lanes. The next lanes belong to other teams, which want the same elements of A, and
that matters because A takes up to eight loads for each load of weights.
#}
{% set rows, columns, depth = range(tile.rows), range(tile.columns), range(tile.depth) %}
{% set step_chunks = tile.members * tile.depth %}
{% set quads = chunk // 4 %}
const ALONG = {{ tile.along }}u;
const TEAMS = {{ tile.teams }}u;
const MEMBERS = {{ tile.members }};
const WIDTH = {{ tile.width }}u;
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
{% for r in rows %}{% for c in columns %}
  var sum{{ r }}_{{ c }} = 0.0;
{% endfor %}{% endfor %}

  for (var first = member; first < CHUNKS; first += {{ step_chunks }}) {
    // Every load of a step is started before any is used.
{% for d in depth %}
    let chunk{{ d }} = {{ ("min(first + %d * MEMBERS, CHUNKS - 1)" if d and CHUNKS % step_chunks else "first + %d * MEMBERS") % d }};
{% for c in columns %}
{% if bits %}
    let held{{ d }}_{{ c }} = load4_words(column{{ c }}, 4 * chunk{{ d }});
    let scale{{ d }}_{{ c }} = load_scales(column{{ c }}, i32(u32(chunk{{ d }}) / {{ group // chunk }}u));
{% else %}
    let held{{ d }}_{{ c }} = fetch_quad(column{{ c }}, chunk{{ d }});
{% endif %}
{% endfor %}
{% endfor %}
{% for d in depth %}
    {
{% for r in rows %}{% for c in columns %}
      var part{{ r }}_{{ c }} = {{ "0.0" if bits else "sum%d_%d" % (r, c) }};
{% endfor %}{% endfor %}
{% for q in range(quads) %}
{% for r in rows %}
      let a{{ q }}_{{ r }} = fetch_a(row{{ r }}, {{ quads }} * chunk{{ d }} + {{ q }});
{% endfor %}
{% for c in columns %}
      let b{{ q }}_{{ c }} = {{ "levels%d(held%d_%d[%d])" % (q % (quads // 4), d, c, q // (quads // 4)) if bits else "held%d_%d" % (d, c) }};
{% for r in rows %}
      part{{ r }}_{{ c }} = add_dot(part{{ r }}_{{ c }}, a{{ q }}_{{ r }}, b{{ q }}_{{ c }});
{% endfor %}
{% endfor %}
{% endfor %}
{% for r in rows %}{% for c in columns %}
{% set sum = "sum%d_%d" % (r, c) %}
{% set added = "fma(part%d_%d, scale%d_%d, %s)" % (r, c, d, c, sum) if bits else "part%d_%d" % (r, c) %}
      {{ sum }} = {{ "select(%s, %s, first + %d * MEMBERS < CHUNKS)" % (sum, added, d) if d and CHUNKS % step_chunks else added }};
{% endfor %}{% endfor %}
    }
{% endfor %}
  }

{% if tile.members == 1 %}
{% for r in rows %}{% for c in columns %}
  emit(first_row, first_column, {{ r * tile.width + c * tile.teams }} + team, sum{{ r }}_{{ c }});
{% endfor %}{% endfor %}
{% elif tile.subgroup %}
  // The workgroup is one team. Where it is also one subgroup, workgroup memory goes unused.
  let is_divided = subgroupAdd(1) != MEMBERS;
  var total = 0.0;
{% for r in rows %}{% for c in columns %}
{% set item = r * tile.columns + c %}
  total = select(total, subgroupAdd(sum{{ r }}_{{ c }}), lane == {{ item }});
  if (is_divided) { partial[{{ item }} * PITCH + member] = sum{{ r }}_{{ c }}; }
{% endfor %}{% endfor %}
  workgroupBarrier();
  if (lane < {{ tile.results }}) {
    if (is_divided) { total = fold(lane, 0, 1, MEMBERS); }
    emit(first_row, first_column, lane, total);
  }
{% else %}
{% for r in rows %}{% for c in columns %}
  partial[({{ r * tile.width + c * tile.teams }} + team) * PITCH + member] = sum{{ r }}_{{ c }};
{% endfor %}{% endfor %}
  workgroupBarrier();
{% if tile.shares < tile.members %}
  // A large team's sums are first folded into a few shares.
  if (lane < {{ tile.results * tile.shares }}) {
    let item = i32(u32(lane) % {{ tile.results }}u);
    let share = i32(u32(lane) / {{ tile.results }}u);
    partial[item * PITCH + share] = fold(item, share, {{ tile.shares }}, MEMBERS);
  }
  workgroupBarrier();
{% endif %}
  for (var item = lane; item < {{ tile.results }}; item += THREADS) {
    emit(first_row, first_column, item, fold(item, 0, 1, {{ tile.shares }}));
  }
{% endif %}
}
{% if tile.members > 1 %}

fn fold(item: i32, first: i32, step: i32, end: i32) -> f32 {
  var total = 0.0;
  for (var base = 0; base < end; base += step) {
    if (base + first < end) { total += partial[item * PITCH + base + first]; }
  }
  return total;
}
{% endif %}

fn emit(first_row: i32, first_column: i32, item: i32, value: f32) {
  let m = first_row + i32(u32(item) / WIDTH);
  let n = first_column + i32(u32(item) % WIDTH);
  if ({{ "m < M" if M % tile.rows else "true" }} && {{ "n < N" if N % tile.width else "true" }}) {
    store(0, m, n, value);
  }
}
