fsdp.input "x" : f32[1, 12, 4]
fsdp.parameter @up : f32[8, 4] group 0
fsdp.parameter @down : f32[4, 8] frozen
fsdp.buffer @out : f32[12, 4]

fsdp.func "micro_batch" {
  %x = fsdp.read_batch "x" : f32[1, 12, 4]
  %up = fsdp.read_parameter @up : f32[8, 4]
  %down = fsdp.read_parameter @down : f32[4, 8]
  %rows = compute.view %x : f32[1, 12, 4] -> f32[12, 4]
  %in = compute.call "aten.tanh"(%rows) : (f32[12, 4]) -> f32[12, 4]
  %upT = compute.view %up : f32[8, 4] -> f32[4, 8] strides [1, 4]
  %wide = compute.call "aten.mm"(%in, %upT) : (f32[12, 4], f32[4, 8] strides [1, 4]) -> f32[12, 8]
  %active = compute.call "aten.relu"(%wide) : (f32[12, 8]) -> f32[12, 8]
  %downT = compute.view %down : f32[4, 8] -> f32[8, 4] strides [1, 8]
  %narrow = compute.call "aten.mm"(%active, %downT) : (f32[12, 8], f32[8, 4] strides [1, 8]) -> f32[12, 4]
  %sum = compute.call "aten.add.Tensor"(%narrow, %in) : (f32[12, 4], f32[12, 4]) -> f32[12, 4]
  %out = compute.call "aten.flip"(%sum, [0]) : (f32[12, 4]) -> f32[12, 4]
  fsdp.write_buffer %out to @out : f32[12, 4]
  fsdp.backward
  %activeT = compute.view %active : f32[12, 8] -> f32[8, 12] strides [1, 8]
  %gradient = compute.call "aten.mm"(%activeT, %in) : (f32[8, 12] strides [1, 8], f32[12, 4]) -> f32[8, 4]
  fsdp.gradient %gradient of @up : f32[8, 4]
}
