{# What the masks add to a score. Queries past the end repeat the last. #}
fn bias(batch: i32, head: i32, query: i32, key: i32) -> f32 {
{% if causal %}
  return select(-infinity(), 0.0, key <= query);
{% elif mask == "bool" %}
  return select(-infinity(), 0.0, load_mask(batch, head, min(query, QUERIES - 1), key) != 0);
{% elif mask %}
  return load_mask(batch, head, min(query, QUERIES - 1), key);
{% else %}
  return 0.0;
{% endif %}
}

fn masked(product: f32, added: f32) -> f32 {
  let score = product * {{ literal(scale) }};
  return {{ "select(score, added, is_minus_infinity(added))" if causal else "score + added" if mask else "score" }};
}

{% include "attention_average.wgsl" %}
