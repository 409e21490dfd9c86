{#
The log-probability of each row's chosen token, and then of its likeliest ones, best first. One
workgroup takes a row, and passes over the logits once for each of those.
#}
var<workgroup> cells: array<vec2<u32>, THREADS>;

// Ordered as the logits are, and never 0.
fn rank_of(logit: f32) -> u32 {
  return max(bitcast<u32>(sort_key(logit)) ^ 0x80000000u, 1u);
}

// Of (rank, token) pairs. Among equals the first token leads.
fn leads(a: vec2<u32>, b: vec2<u32>) -> bool {
  return a.x > b.x || (a.x == b.x && a.y < b.y);
}

fn combined(own: vec2<u32>, adds: bool, lane: i32) -> vec2<u32> {
  workgroupBarrier();
  cells[lane] = own;
  for (var half = THREADS / 2; half > 0; half /= 2) {
    workgroupBarrier();
    if (lane < half) {
      let a = cells[lane];
      let b = cells[lane + half];
      let sum = vec2(bitcast<u32>(bitcast<f32>(a.x) + bitcast<f32>(b.x)), 0u);
      cells[lane] = select(select(b, a, leads(a, b)), sum, adds);
    }
  }
  workgroupBarrier();
  return cells[0];
}

// The likeliest token behind the one given.
fn runner_up(ahead: vec2<u32>, any: bool, row: i32, lane: i32) -> vec2<u32> {
  var own = vec2(0u);
  for (var token = lane; token < TOKENS; token += THREADS) {
    let next = vec2(rank_of(load_logits(row, token)), u32(token));
    if ((any || leads(ahead, next)) && leads(next, own)) {
      own = next;
    }
  }
  return combined(own, false, lane);
}

fn kernel(group: i32, lane: i32) {
  let row = group;
  let wanted = min(i32(load_settings(row, LOGPROBS)), min(PLACES, TOKENS + 1));
  var own = vec2(0.0);  // Each of the first lanes gives one token and its log-probability.
  if (wanted > 0) {
    var best = runner_up(vec2(0u), true, row, lane);
    let peak = load_logits(row, i32(best.y));
    var mass = 0.0;
    for (var token = lane; token < TOKENS; token += THREADS) {
      mass += exp(load_logits(row, token) - peak);
    }
    let total = bitcast<f32>(combined(vec2(bitcast<u32>(mass), 0u), true, lane).x);
    var token = clamp(load_chosen(row), 0, TOKENS - 1);
    for (var place = 1; place < wanted; place++) {
      if (place > 1) {
        best = runner_up(best, false, row, lane);
      }
      token = select(token, i32(best.y), lane == place);
    }
    if (lane < wanted) {
      own = vec2(f32(token), load_logits(row, token) - peak - log(total));
    }
  }
  if (lane < PLACES) {
    store(row, lane, 0, own.x);
    store(row, lane, 1, own.y);
  }
}
