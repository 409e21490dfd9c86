{#
Macros for products in packed f16, where one instruction multiplies two pairs and adds them to two sums.

The pairs lie along K, so that no operand is shuffled: NVIDIA's compiler spends an instruction on each
swizzle. A `line` of workgroup memory has one pair of K for every row (or column), two rows to a
vector. The first pairs of all quads come before the second ones, which keeps writers in different banks.
#}
{% macro declarations() %}
alias Half4 = vec4<f16>;

// Direct3D rounds what is too large for f16 down to 65504. Doubling that makes it infinite.
fn narrowed(x: vec4<f32>) -> Half4 {
  return Half4(x * 0.5) * 2.0;
}

// Four sums, from the two halves of each.
fn folded(low: Half4, high: Half4) -> Half4 {
  return vec4(low.xz, high.xz) + vec4(low.yw, high.yw);
}

fn are_finite(x: vec4<f32>) -> bool {
  return is_finite(x.x + x.y + x.z + x.w);
}
{% endmacro %}

{# Writes four rows of a quad, which the caller gives one at a time, `along_k` or a k at a time. #}
{% macro keep(memory, start, pitch, quads, quad, vector, along_k) %}
{% for j in range(4) %}
      let kept{{ j }} = {{ caller(j) | trim }};
{% endfor %}
      let place = {{ start }} + {{ quad }} * {{ pitch }}u + 2u * {{ vector }};
{% for pair in range(2) %}{% for h in range(2) %}
{% set first, lanes = (2 * h, ("xy", "zw")[pair]) if along_k else (2 * pair, ("xy", "zw")[h]) %}
      {{ memory }}[place + {{ pair * quads * pitch + h }}u] = vec4(kept{{ first }}.{{ lanes }}, kept{{ first + 1 }}.{{ lanes }}){{ "" if along_k else ".xzyw" }};
{% endfor %}{% endfor %}
{%- endmacro %}

{% macro parts(rows, vectors) %}
{% for r in range(rows) %}{% for h in range(2 * vectors) %}
      var part{{ r }}_{{ h }} = Half4();
{% endfor %}{% endfor %}
{%- endmacro %}

{% macro sums(r, v) %}folded(part{{ r }}_{{ 2 * v }}, part{{ r }}_{{ 2 * v + 1 }}){% endmacro %}

{#
Adds `count` of the `quads` in memory to the parts. A side is the memory, the place of the invocation's first four rows
in the first quad, the pitch, and the distance to its next four rows.
#}
{% macro multiply(rows, vectors, count, quads, a, b) %}
{% for quad in range(count) %}{% for pair in range(2) %}
      {
{% for name, length, (memory, place, pitch, apart) in (("a", rows // 2, a), ("b", 2 * vectors, b)) %}{% for n in range(length) %}
        let {{ name }}{{ n }} = {{ memory }}[{{ place }} + {{ (pair * quads + quad) * pitch + n // 2 * 2 * apart + n % 2 }}u];
{% endfor %}{% endfor %}
{% for r in range(rows) %}{% for h in range(2 * vectors) %}
        part{{ r }}_{{ h }} = fma(a{{ r // 2 }}.{{ ("xyxy", "zwzw")[r % 2] }}, b{{ h }}, part{{ r }}_{{ h }});
{% endfor %}{% endfor %}
      }
{% endfor %}{% endfor %}
{%- endmacro %}
