{#
Reads a weight that has a row for each column of the result. With `bits` it is quantised: `words`
hold its levels, and `scales` a factor for each `group` of them. Otherwise it is `b`, of floats.

  fetch_quad(n, quad) -> Quad     starts loading four weights of row n
  unpack_quad(Quad, quad)         gives them as floats, so that nothing waits for the load before
#}
{% if bits %}
{% set quads_in_word = 8 // bits %}
// A level is masked where it lies in its word, and the power of two is then taken out exactly.
{% for part in range(quads_in_word) %}
{% set shifts = range(16 * part, 16 * part + 4 * bits, bits) %}
fn levels{{ part }}(word: i32) -> vec4<f32> {
  let masks = vec4({% for s in shifts %}{{ "0x%xu" % ((2 ** bits - 1) * 2 ** s) }}{{ ", " if not loop.last }}{% endfor %});
  let units = vec4({% for s in shifts %}0x1p-{{ s }}f{{ ", " if not loop.last }}{% endfor %});
  return fma(vec4<f32>(vec4(bitcast<u32>(word)) & masks), units, vec4(-{{ 2 ** (bits - 1) }}.0));
}

{% endfor %}
struct Quad {
  word: i32,
  scale: f32,
}

fn fetch_quad(n: i32, quad: i32) -> Quad {
  return Quad(load_words(n, i32(u32(quad) / {{ quads_in_word }}u)), load_scales(n, i32(u32(quad) / {{ group // 4 }}u)));
}

fn levels_of(held: Quad, quad: i32) -> vec4<f32> {
  return levels0(held.word{{ " >> (u32(quad & 1) * 16u)" if bits == 4 }});
}

fn unpack_quad(held: Quad, quad: i32) -> vec4<f32> {
  return levels_of(held, quad) * held.scale;
}
{% else %}
fn fetch_quad(n: i32, quad: i32) -> Held_b {
  return fetch4_b(n, 4 * quad);
}

fn unpack_quad(held: Held_b, quad: i32) -> vec4<f32> {
  return widen_b(held);
}
{% endif %}
