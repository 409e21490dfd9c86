{#
Macros for matvec.wgsl: a batch's rows times a chunk of levels, in a loop. Unrolled, that code would
take longer to fetch than to run.

A packed tile multiplies in f16, two along K at a time. Levels stay whole numbers, so they are exact
and no product underflows. Each half of a sum takes at most 16 terms before it is scaled and added
up in f32. A result that overflowed on the way is worked out again.
#}
{% set in_word = 32 // bits %}
{% set shrink = 4 if tile.packed and bits == 8 else 1 %}

{% macro packed_declarations() %}
fn half_a(m: i32, quad: i32) -> vec4<f16> {
{% if QUADS % (chunk // 4) %}
  return select(vec4<f16>(), vec4<f16>(fetch4_a(0, m, 4 * min(quad, QUADS - 1))), quad < QUADS);
{% else %}
  return vec4<f16>(fetch4_a(0, m, 4 * quad));
{% endif %}
}

// A level from each half of a word. Under the exponent of 1024, its bits count in ones.
fn half_levels(word: u32, shift: u32) -> vec2<f16> {
  let raised = vec2<f16>(unpack2x16float((word & ({{ "0x%xu" % ((2 ** bits - 1) * 0x10001) }} << shift)) | 0x64006400u));
  let unit = 1.0 / f32({{ shrink }}u << shift);
  return fma(raised, vec2(f16(unit)), vec2(f16(-1024.0 * unit - {{ 2 ** (bits - 1) / shrink }})));
}

fn in_f32(m: i32, n: i32) -> f32 {
  var sum = 0.0;
  for (var quad = 0; quad < QUADS; quad++) {
    sum = add_dot(sum, load4_a(0, m, 4 * quad), unpack_quad(fetch_quad(n, quad), quad));
  }
  return sum;
}
{% endmacro %}

{% macro add_chunk(rows, columns) %}
{% set words, pairs = range(16 // in_word if tile.packed else 1), range(in_word // 2) %}
{% set turns = 4 // words | length %}
{% for c in columns %}
    var words{{ c }} = bitcast<vec4<u32>>(held0_{{ c }});
{% for r in rows %}
    var part{{ r }}_{{ c }} = {{ "vec2<f16>()" if tile.packed else "0.0" }};
{% endfor %}{% endfor %}
    for (var turn = 0; turn < {{ turns }}{{ " + i32(unseen_zero)" if turns > 1 }}; turn++) {
{% for w in words %}
{% for q in range(in_word // 4) %}{% for r in rows %}
      let a{{ w }}_{{ q }}_{{ r }} = {{ "half_a" if tile.packed else "fetch_a" }}(row{{ r }}, {{ chunk // 4 }} * chunk0 + {{ chunk // 4 // turns }} * turn + {{ w * in_word // 4 + q }});
{% endfor %}{% endfor %}
{% for q in range(in_word // 4) if not tile.packed %}{% for c in columns %}
      let b{{ q }}_{{ c }} = levels{{ q }}(bitcast<i32>(words{{ c }}.x));
{% for r in rows %}
      part{{ r }}_{{ c }} = add_dot(part{{ r }}_{{ c }}, a0_{{ q }}_{{ r }}, b{{ q }}_{{ c }});
{% endfor %}
{% endfor %}{% endfor %}
{% for c in columns if tile.packed %}
{% for n in pairs %}
      let apart{{ w }}_{{ c }}_{{ n }} = half_levels(words{{ c }}[{{ w }}] >> {{ n * bits // 8 * 8 }}u, {{ n * bits % 8 }}u);
{% endfor %}
{% for n in pairs %}
{% set first, side = 2 * n % (in_word // 2), "xy"[4 * n // in_word] %}
      let b{{ w }}_{{ c }}_{{ n }} = vec2(apart{{ w }}_{{ c }}_{{ first }}.{{ side }}, apart{{ w }}_{{ c }}_{{ first + 1 }}.{{ side }});
{% for r in rows %}
      part{{ r }}_{{ c }} = fma(a{{ w }}_{{ n // 2 }}_{{ r }}.{{ ["xy", "zw"][n % 2] }}, b{{ w }}_{{ c }}_{{ n }}, part{{ r }}_{{ c }});
{% endfor %}
{% endfor %}{% endfor %}
{% endfor %}
{% for c in columns if turns > 1 %}
      words{{ c }} = words{{ c }}.{{ "zwxy" if turns == 2 else "yzwx" }};
{% endfor %}
    }
{% for r in rows %}{% for c in columns %}
{% set part = "part%d_%d" % (r, c) %}
    sum{{ r }}_{{ c }} = fma({{ "f32(%s.x + %s.y)" % (part, part) if tile.packed else part }}, scale0_{{ c }} * {{ shrink }}.0, sum{{ r }}_{{ c }});
{% endfor %}{% endfor %}
{% endmacro %}
