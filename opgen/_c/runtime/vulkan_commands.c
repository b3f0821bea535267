/* Playing a plan on Vulkan, as one command buffer that is recorded once. The caller's arrays are the host's. */
#include "vulkan.h"

#include <stdlib.h>
#include <string.h>

enum { STAGING_BYTES = 16 << 20 };
/* A thread that sleeps in the driver wakes about 0.2 ms late. */
#define POLL_SECONDS 0.005

typedef struct {
  uint64_t plan, generation;
  VkCommandBuffer commands;
  VkDescriptorPool descriptors;
  size_t sets, bindings; /* What that has room for. */
  /* The tables come first among the inputs. Each of the caller's arrays has an offset in its buffer. */
  uint64_t input_bytes, output_bytes, offsets[];
} Recording;

static int begin(Handle *h, Vulkan *vk, VkCommandBuffer *commands) {
  VkCommandBufferAllocateInfo request = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), .commandPool = vk->pool,
                                         .commandBufferCount = 1};
  if (*commands) CHECK(h, "recording", vk->ResetCommandBuffer(*commands, 0));
  else CHECK(h, "a command buffer", vk->AllocateCommandBuffers(vk->device, &request, commands));
  VkCommandBufferBeginInfo start = {TYPE(COMMAND_BUFFER_BEGIN_INFO)};
  return og_check_vulkan(h, vk->BeginCommandBuffer(*commands, &start), "recording");
}

#define COMPUTING VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
#define COPYING VK_PIPELINE_STAGE_TRANSFER_BIT
#define ANY_WORK (COMPUTING | COPYING)

static VkAccessFlags accesses(VkPipelineStageFlags stages) {
  return (stages & COMPUTING ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT : 0) |
         (stages & COPYING ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0) |
         (stages & VK_PIPELINE_STAGE_HOST_BIT ? VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT : 0);
}

static void barrier(Vulkan *vk, VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after) {
  VkMemoryBarrier it = {TYPE(MEMORY_BARRIER), .srcAccessMask = accesses(before), .dstAccessMask = accesses(after)};
  vk->CmdPipelineBarrier(commands, before, after, 0, 1, &it, 0, NULL, 0, NULL);
}

/* What comes later, on the device or on the host, sees all that these commands wrote. */
static int end(Handle *h, Vulkan *vk, VkCommandBuffer commands) {
  barrier(vk, commands, ANY_WORK, ANY_WORK | VK_PIPELINE_STAGE_HOST_BIT);
  return og_check_vulkan(h, vk->EndCommandBuffer(commands), "recording");
}

/* A driver in software needs the core that polling would take. */
static int submit_and_wait(Handle *h, Vulkan *vk, VkCommandBuffer commands) {
  VkSubmitInfo submission = {TYPE(SUBMIT_INFO), .commandBufferCount = 1, .pCommandBuffers = &commands};
  CHECK(h, "submitting", vk->ResetFences(vk->device, 1, &vk->fence));
  CHECK(h, "submitting", vk->QueueSubmit(vk->queue, 1, &submission, vk->fence));
  for (double limit = og_seconds() + POLL_SECONDS; !h->is_software && og_seconds() < limit;)
    if (vk->GetFenceStatus(vk->device, vk->fence) != VK_NOT_READY) break;
  return og_check_vulkan(h, vk->WaitForFences(vk->device, 1, &vk->fence, VK_TRUE, UINT64_MAX),
                         "waiting for the device");
}

/* With room to spare, for extents that grow from call to call. */
static int grow(Handle *h, Vulkan *vk, Buffer *buffer, uint64_t bytes, Home home) {
  if (bytes < buffer->bytes) return 0;
  uint64_t roomy = buffer->bytes + buffer->bytes / 2;
  vk->generation++;
  og_free_buffer(vk, buffer);
  return roomy > bytes && !og_make_buffer(h, buffer, roomy, home) ? 0 : og_make_buffer(h, buffer, bytes, home);
}

/* Zeros go only to whole blocks, whose sizes are multiples of 4. */
int og_vulkan_upload(Handle *h, void *stream, Memory memory, uint64_t offset, const void *data, uint64_t bytes) {
  (void)stream;
  Vulkan *vk = h->device;
  VkBuffer target = ((Buffer *)memory)->buffer;
  if (data) TRY(grow(h, vk, &vk->sent, smaller(bytes, STAGING_BYTES), TO_DEVICE));
  for (uint64_t at = 0, piece; at < bytes; at += piece) {
    piece = data ? smaller(bytes - at, STAGING_BYTES) : bytes;
    TRY(begin(h, vk, &vk->transfers));
    if (data) memcpy(vk->sent.mapped, (const char *)data + at, piece);
    if (data) vk->CmdCopyBuffer(vk->transfers, vk->sent.buffer, target, 1, &(VkBufferCopy){0, offset + at, piece});
    else vk->CmdFillBuffer(vk->transfers, target, offset, piece, 0);
    TRY(end(h, vk, vk->transfers));
    TRY(submit_and_wait(h, vk, vk->transfers));
  }
  return 0;
}

static VkDescriptorBufferInfo stretch_at(Handle *h, const Plan *plan, Place place) {
  Vulkan *vk = h->device;
  const Buffer *own[] = {[ARENA] = &vk->arena, [TABLES] = &vk->inputs, [STATUS] = &vk->status}, *buffer;
  if (place.memory >= FIRST_ARGUMENT) {
    buffer = place.memory - FIRST_ARGUMENT < plan->program->inputs ? &vk->inputs : &vk->outputs;
    place.offset += ((Recording *)plan->recording)->offsets[place.memory - FIRST_ARGUMENT];
  } else {
    buffer = place.memory < FIRST_BLOCK ? own[place.memory] : (const Buffer *)h->memories[place.memory];
  }
  return (VkDescriptorBufferInfo){buffer->buffer, place.offset,
                                  smaller(buffer->bytes - place.offset, vk->binding_bytes)};
}

static int record_launch(Handle *h, Vulkan *vk, const Plan *plan, const Launch *it) {
  Recording *recording = plan->recording;
  const Place *places = &plan->places.items[it->places.first];
  if (it->kernel == NONE) {
    VkDescriptorBufferInfo source = stretch_at(h, plan, places[0]), target = stretch_at(h, plan, places[1]);
    VkBufferCopy copy = {source.offset, target.offset, places->bytes};
    vk->CmdCopyBuffer(recording->commands, source.buffer, target.buffer, 1, &copy);
    return 0;
  }
  if (!vk->pipelines[it->kernel]) TRY(og_make_pipeline(h, it->kernel, it->places.count));
  VkDescriptorBufferInfo stretches[MAX_BINDINGS];
  for (uint32_t i = 0; i < it->places.count; i++) {
    const char *text = "the device binds arrays of up to %.0f bytes, not of %.0f";
    if (places[i].bytes > vk->binding_bytes)
      return og_fail(h, OPGEN_UNIMPLEMENTED, text, (double)vk->binding_bytes, (double)places[i].bytes);
    stretches[i] = stretch_at(h, plan, places[i]);
  }
  const Layout *layout = &vk->layouts[it->places.count];
  VkDescriptorSetAllocateInfo request = {TYPE(DESCRIPTOR_SET_ALLOCATE_INFO), .descriptorPool = recording->descriptors,
                                         .descriptorSetCount = 1, .pSetLayouts = &layout->set};
  VkWriteDescriptorSet write = {TYPE(WRITE_DESCRIPTOR_SET), .descriptorCount = it->places.count,
                                .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, .pBufferInfo = stretches};
  CHECK(h, "a kernel's bindings", vk->AllocateDescriptorSets(vk->device, &request, &write.dstSet));
  vk->UpdateDescriptorSets(vk->device, 1, &write, 0, NULL);
  VkCommandBuffer commands = recording->commands;
  vk->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, vk->pipelines[it->kernel]);
  vk->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout->pipeline, 0, 1, &write.dstSet, 0, NULL);
  vk->CmdPushConstants(commands, layout->pipeline, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * it->constants.count,
                       &plan->constants.items[it->constants.first]);
  vk->CmdDispatch(commands, it->groups, 1, 1);
  return 0;
}

static int empty_descriptors(Handle *h, Vulkan *vk, const Plan *plan, Recording *it) {
  size_t sets = plan->launches.count, bindings = 0;
  for (size_t i = 0; i < sets; i++) bindings += plan->launches.items[i].places.count;
  if (sets <= it->sets && bindings <= it->bindings)
    return og_check_vulkan(h, vk->ResetDescriptorPool(vk->device, it->descriptors, 0), "a call's bindings");
  vk->DestroyDescriptorPool(vk->device, it->descriptors, NULL);
  it->descriptors = VK_NULL_HANDLE;
  it->sets = 0;
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, (uint32_t)bindings};
  VkDescriptorPoolCreateInfo request = {TYPE(DESCRIPTOR_POOL_CREATE_INFO), .maxSets = (uint32_t)sets,
                                        .poolSizeCount = 1, .pPoolSizes = &size};
  CHECK(h, "a call's bindings", vk->CreateDescriptorPool(vk->device, &request, NULL, &it->descriptors));
  it->sets = sets;
  it->bindings = bindings;
  return 0;
}

static int make_room(Handle *h, Vulkan *vk, const Plan *plan, Recording *it) {
  it->input_bytes = 4 * plan->tables.count;
  it->output_bytes = 0;
  for (uint32_t i = 0; i < plan->bytes.count; i++) {
    uint64_t *used = i < plan->program->inputs ? &it->input_bytes : &it->output_bytes;
    it->offsets[i] = *used;
    *used += aligned(plan->bytes.items[i]);
  }
  TRY(grow(h, vk, &vk->arena, plan->arena_bytes, ON_DEVICE));
  TRY(grow(h, vk, &vk->inputs, it->input_bytes, ON_DEVICE));
  TRY(grow(h, vk, &vk->outputs, it->output_bytes, ON_DEVICE));
  TRY(grow(h, vk, &vk->sent, it->input_bytes, TO_DEVICE));
  return grow(h, vk, &vk->received, it->output_bytes, TO_HOST);
}

static int record(Handle *h, Vulkan *vk, const Plan *plan, Recording *it) {
  it->plan = 0;
  TRY(make_room(h, vk, plan, it));
  TRY(begin(h, vk, &it->commands));
  TRY(empty_descriptors(h, vk, plan, it));
  VkBufferCopy inputs = {0, 0, it->input_bytes}, outputs = {0, 0, it->output_bytes};
  if (inputs.size) vk->CmdCopyBuffer(it->commands, vk->sent.buffer, vk->inputs.buffer, 1, &inputs);
  VkPipelineStageFlags before = COPYING;
  for (const Launch *launch = plan->launches.items; launch < plan->launches.items + plan->launches.count; launch++) {
    /* A chain of barriers keeps the order, but only a wider one shows a kernel what an earlier copy wrote. */
    VkPipelineStageFlags own = launch->kernel == NONE ? COPYING : COMPUTING;
    if (before == own && own == COMPUTING) barrier(vk, it->commands, COMPUTING, COMPUTING);
    else barrier(vk, it->commands, ANY_WORK, ANY_WORK);
    TRY(record_launch(h, vk, plan, launch));
    before = own;
  }
  barrier(vk, it->commands, ANY_WORK, COPYING);
  if (outputs.size) vk->CmdCopyBuffer(it->commands, vk->outputs.buffer, vk->received.buffer, 1, &outputs);
  TRY(end(h, vk, it->commands));
  it->plan = plan->serial;
  it->generation = vk->generation;
  return 0;
}

int og_vulkan_play(Handle *h, Plan *plan, void *stream) {
  (void)stream;
  Vulkan *vk = h->device;
  Recording *it = plan->recording;
  if (!it && !(it = plan->recording = calloc(1, sizeof *it + plan->bytes.count * sizeof *it->offsets)))
    return og_no_memory(h);
  if (it->plan != plan->serial || it->generation != vk->generation) TRY(record(h, vk, plan, it));
  const Memory *arrays = h->memories + FIRST_ARGUMENT;
  const uint64_t *bytes = plan->bytes.items;
  if (plan->tables.count) memcpy(vk->sent.mapped, plan->tables.items, 4 * plan->tables.count);
  for (uint32_t i = 0; i < plan->program->inputs; i++)
    if (bytes[i]) memcpy(vk->sent.mapped + it->offsets[i], (const void *)arrays[i], bytes[i]);
  TRY(submit_and_wait(h, vk, it->commands));
  for (uint32_t i = plan->program->inputs; i < plan->bytes.count; i++)
    if (bytes[i]) memcpy((void *)arrays[i], vk->received.mapped + it->offsets[i], bytes[i]);
  return 0;
}

/* Its command buffer goes with the pool. */
void og_vulkan_forget(Handle *h, void *recording) {
  Vulkan *vk = h->device;
  vk->DestroyDescriptorPool(vk->device, ((Recording *)recording)->descriptors, NULL);
  free(recording);
}
