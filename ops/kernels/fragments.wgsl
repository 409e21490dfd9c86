{#
Macros for matrix units. Workgroup memory is an array of `Bits`, each four operands of a row, and
a fragment's place and pitch are counted in those. It is untyped so that it can hold f32 sums too.

The array must start at a multiple of 16 bytes, which its type does not ensure: NVIDIA rounds a
fragment's address down in silence. So no other workgroup variable may have any other size.
#}
{% macro declarations(unit) %}
alias Operands = vec4<{{ unit.operand }}>;
alias Bits = vec{{ 2 if unit.operand == "f16" else 4 }}<u32>;
alias Left = subgroup_matrix_left<{{ unit.operand }}, {{ unit.k }}, {{ unit.m }}>;
alias Right = subgroup_matrix_right<{{ unit.operand }}, {{ unit.n }}, {{ unit.k }}>;
alias Sums = subgroup_matrix_result<f32, {{ unit.n }}, {{ unit.m }}>;
// Elements of workgroup memory for four sums.
const WIDE = {{ 2 if unit.operand == "f16" else 1 }}u;

var<private> subgroup_index: u32;

fn sums_at(place: u32) -> vec4<f32> {
  return bitcast<vec4<f32>>({{ "vec4(scratch[place], scratch[place + 1u])" if unit.operand == "f16" else "scratch[place]" }});
}
{% endmacro %}

{% macro bits(four, inside="") %}
{{ ("select(Bits(), bitcast<Bits>(Operands(%s)), %s)" if inside else "bitcast<Bits>(Operands(%s))%s") % (four, inside) }}
{%- endmacro %}
