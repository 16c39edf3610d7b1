fsdp.input "q" : f32[1, 4, 16, 8]
fsdp.input "kv" : f32[1, 2, 16, 8]
fsdp.buffer @out : f32[1, 4, 16, 8]

fsdp.func "micro_batch" {
  %q = fsdp.read_batch "q" : f32[1, 4, 16, 8]
  %kv = fsdp.read_batch "kv" : f32[1, 2, 16, 8]
  %query = compute.call "aten.tanh"(%q) : (f32[1, 4, 16, 8]) -> f32[1, 4, 16, 8]
  %key = compute.call "aten.tanh"(%kv) : (f32[1, 2, 16, 8]) -> f32[1, 2, 16, 8]
  %mixed:3 = compute.call "fsdpc.attention"(%query, %key, %key, none, 0.0, true, 0.5)
    : (f32[1, 4, 16, 8], f32[1, 2, 16, 8], f32[1, 2, 16, 8])
    -> f32[1, 4, 16, 8] strides [512, 8, 32, 1], f32[1, 4, 16], i64[]
  %out = compute.call "aten.relu"(%mixed#0) : (f32[1, 4, 16, 8] strides [512, 8, 32, 1]) -> f32[1, 4, 16, 8]
  fsdp.write_buffer %out to @out : f32[1, 4, 16, 8]
}
