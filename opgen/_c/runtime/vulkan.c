/* Opening a Vulkan device: the target that its features allow, and its memory. */
#include "vulkan.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 64, MOST_FAMILIES = 32, WORKGROUP_BYTES = 32 << 10 };
enum { NVIDIA = 0x10de, AMD = 0x1002, MESA = 0x10005 };

/* VkPhysicalDeviceCooperativeMatrixFeaturesKHR, which older headers lack. */
typedef struct {
  VkStructureType sType;
  void *pNext;
  VkBool32 matrices, robust_access;
} MatrixFeatures;
#define MATRIX_FEATURES ((VkStructureType)1000506000)
#define MATRIX_EXTENSION "VK_KHR_cooperative_matrix"

typedef struct {
  VkPhysicalDeviceFeatures2 core;
  VkPhysicalDeviceVulkan11Features v11;
  VkPhysicalDeviceVulkan12Features v12;
  VkPhysicalDeviceSubgroupSizeControlFeaturesEXT sizes;
  MatrixFeatures matrices;
} Features;

typedef struct {
  VkPhysicalDevice device;
  VkPhysicalDeviceProperties2 core;
  VkPhysicalDeviceSubgroupProperties subgroups;
  VkPhysicalDeviceFloatControlsProperties floats;
  VkPhysicalDeviceSubgroupSizeControlPropertiesEXT sizes;
  bool has_size_extension, has_matrix_extension;
  Features features;
} Facts;

int og_check_vulkan(Handle *h, VkResult result, const char *action) {
  if (result >= 0) return 0;
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY)
    return og_fail(h, OPGEN_OUT_OF_MEMORY, "the host has no memory for %s", action);
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
    return og_fail(h, OPGEN_OUT_OF_MEMORY, "the device has no memory for %s", action);
  const char *reason = result == VK_ERROR_INCOMPATIBLE_DRIVER ? ": no driver is installed"
                       : result == VK_ERROR_DEVICE_LOST       ? ": the device is lost"
                                                              : "";
  return og_fail(h, OPGEN_DEVICE_ERROR, "%s failed with VkResult %d%s", action, (int)result, reason);
}

/* The loader is never closed. */
static int open_instance(Handle *h, Vulkan *vk) {
  void *library = dlopen("libvulkan.so.1", RTLD_NOW),
       *symbol = library ? dlsym(library, "vkGetInstanceProcAddr") : NULL;
  if (!symbol)
    return og_fail(h, OPGEN_DEVICE_ERROR, "the loader libvulkan.so.1 is not installed, or not on the library path");
  PFN_vkGetInstanceProcAddr find = (PFN_vkGetInstanceProcAddr)(uintptr_t)symbol;
  VkApplicationInfo application = {TYPE(APPLICATION_INFO), .pEngineName = "opgen",
                                   .apiVersion = VK_MAKE_VERSION(1, 3, 0)};
  VkInstanceCreateInfo request = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
  VkInstance instance;
  CHECK(h, "starting Vulkan", ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(&request, NULL, &instance));
  vk->instance = instance;
#define FIND(name)                                            \
  if (!(vk->name = (PFN_vk##name)find(instance, "vk" #name))) \
    return og_fail(h, OPGEN_DEVICE_ERROR, "the loader lacks vk" #name);
  VULKAN_FUNCTIONS(FIND)
  return 0;
}

static void chain_features(Features *it, bool has_sizes, bool has_matrices) {
  it->core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
  it->v11.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES;
  it->v12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES;
  it->sizes.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES_EXT;
  it->matrices.sType = MATRIX_FEATURES;
  it->core.pNext = &it->v11;
  it->v11.pNext = &it->v12;
  it->sizes.pNext = has_matrices ? &it->matrices : NULL;
  it->v12.pNext = has_sizes ? &it->sizes : it->sizes.pNext;
}

static int read_facts(Handle *h, Vulkan *vk, Facts *facts) {
  VkPhysicalDeviceProperties *properties = &facts->core.properties;
  vk->GetPhysicalDeviceProperties(facts->device, properties);
  if (properties->apiVersion < VK_API_VERSION_1_2) return og_fail(h, OPGEN_DEVICE_ERROR, "opgen needs Vulkan 1.2");
  uint32_t count = 0;
  CHECK(h, "listing extensions", vk->EnumerateDeviceExtensionProperties(facts->device, NULL, &count, NULL));
  VkExtensionProperties *extensions = calloc(count + 1, sizeof *extensions);
  if (!extensions) return og_no_memory(h);
  VkResult result = vk->EnumerateDeviceExtensionProperties(facts->device, NULL, &count, extensions);
  for (uint32_t i = 0; result >= 0 && i < count; i++) {
    facts->has_size_extension |= !strcmp(extensions[i].extensionName, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
    facts->has_matrix_extension |= !strcmp(extensions[i].extensionName, MATRIX_EXTENSION);
  }
  free(extensions);
  bool has_sizes = facts->has_size_extension || properties->apiVersion >= VK_MAKE_VERSION(1, 3, 0);
  facts->sizes.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES_EXT;
  facts->floats = (VkPhysicalDeviceFloatControlsProperties){TYPE(PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES),
                                                            .pNext = has_sizes ? &facts->sizes : NULL};
  facts->subgroups =
      (VkPhysicalDeviceSubgroupProperties){TYPE(PHYSICAL_DEVICE_SUBGROUP_PROPERTIES), .pNext = &facts->floats};
  facts->core = (VkPhysicalDeviceProperties2){TYPE(PHYSICAL_DEVICE_PROPERTIES_2), .pNext = &facts->subgroups};
  vk->GetPhysicalDeviceProperties2(facts->device, &facts->core);
  chain_features(&facts->features, has_sizes, facts->has_matrix_extension);
  vk->GetPhysicalDeviceFeatures2(facts->device, &facts->features.core);
  return og_check_vulkan(h, result, "listing extensions");
}

static int check_features(Handle *h, const Facts *facts) {
  const Features *has = &facts->features;
  const struct {
    const char *name;
    bool is_met;
  } needs[] = {
      {"storageBuffer8BitAccess", has->v12.storageBuffer8BitAccess},
      {"storageBuffer16BitAccess", has->v11.storageBuffer16BitAccess},
      {"shaderInt8", has->v12.shaderInt8},
      {"shaderInt16", has->core.features.shaderInt16},
      {"shaderFloat16", has->v12.shaderFloat16},
      {"subgroup shuffles", facts->subgroups.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT},
      {"32 KiB of workgroup memory", facts->core.properties.limits.maxComputeSharedMemorySize >= WORKGROUP_BYTES}};
  for (size_t i = 0; i < LENGTH(needs); i++)
    if (!needs[i].is_met) return og_fail(h, OPGEN_DEVICE_ERROR, "the device lacks %s", needs[i].name);
  return 0;
}

/* A vendor's own target comes before those that suit any device with their subgroup size. */
static int choose_target(Handle *h, Vulkan *vk, const Facts *facts) {
  const VkPhysicalDeviceProperties *it = &facts->core.properties;
  const char *own = it->vendorID == NVIDIA ? "nvidia"
                    : it->vendorID == AMD  ? "amd"
                    : it->vendorID == MESA ? "llvmpipe"
                                           : "";
  const char *chips[] = {own, "subgroup32", "subgroup64", "subgroup16", "subgroup8"};
  vk->sets_subgroup_size = facts->features.sizes.subgroupSizeControl &&
                           facts->sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  uint32_t least = vk->sets_subgroup_size ? facts->sizes.minSubgroupSize : facts->subgroups.subgroupSize;
  uint32_t most = vk->sets_subgroup_size ? facts->sizes.maxSubgroupSize : least;
  uint64_t threads = smaller(it->limits.maxComputeWorkGroupInvocations, it->limits.maxComputeWorkGroupSize[0]);
  for (size_t chip = 0; chip < LENGTH(chips); chip++) {
    for (const Target *target = og_bundle.targets; target < og_bundle.targets + og_bundle.count.targets; target++) {
      if (strcmp(target->kind, "vulkan") || strcmp(target->chip, chips[chip])) continue;
      if (target->lanes < least || target->lanes > most || smaller(1024, target->lanes * target->lanes) > threads)
        continue;
      h->target = target;
      if (!strcmp(target->chip, "nvidia") && !facts->features.matrices.matrices) h->lacks = USES_MATRICES;
      return 0;
    }
  }
  og_fail(h, 0, "%s has subgroups of %u to %u threads", it->deviceName, least, most);
  return og_no_target(h, h->message);
}

/* Some widths of floats can only be set together. */
static unsigned subnormal_widths(const VkPhysicalDeviceFloatControlsProperties *it) {
  unsigned able = 16 * it->shaderDenormPreserveFloat16 + 32 * it->shaderDenormPreserveFloat32 +
                  64 * it->shaderDenormPreserveFloat64;
  if (able == 16 + 32 + 64 || it->denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) return able;
  if (it->denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE) return 0;
  return able == 16 + 64 ? able : able & 32;
}

/* Only what kernels may use is turned on: robust access, for one, would slow them. */
static int open_device(Handle *h, Vulkan *vk, const Facts *facts) {
  const Features *has = &facts->features;
  Features wanted = {.sizes.subgroupSizeControl = has->sizes.subgroupSizeControl,
                     .matrices.matrices = has->matrices.matrices};
#define WANT(feature) wanted.feature = has->feature
  WANT(core.features.shaderInt16), WANT(core.features.shaderInt64), WANT(core.features.shaderFloat64);
  WANT(v11.storageBuffer16BitAccess), WANT(v11.variablePointersStorageBuffer), WANT(v11.variablePointers);
  WANT(v12.storageBuffer8BitAccess), WANT(v12.shaderInt8), WANT(v12.shaderFloat16),
      WANT(v12.shaderSubgroupExtendedTypes);
  WANT(v12.vulkanMemoryModel), WANT(v12.vulkanMemoryModelDeviceScope);
  chain_features(&wanted, has->sizes.subgroupSizeControl, has->matrices.matrices);
  const char *extensions[2];
  uint32_t count = 0;
  if (facts->has_size_extension) extensions[count++] = VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME;
  if (has->matrices.matrices) extensions[count++] = MATRIX_EXTENSION;

  VkQueueFamilyProperties families[MOST_FAMILIES];
  uint32_t family = 0, family_count = MOST_FAMILIES;
  vk->GetPhysicalDeviceQueueFamilyProperties(facts->device, &family_count, families);
  while (family < family_count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
  if (family == family_count) return og_fail(h, OPGEN_DEVICE_ERROR, "the device has no queue for computing");
  VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueFamilyIndex = family, .queueCount = 1,
                                   .pQueuePriorities = &(float){1}};
  VkDeviceCreateInfo request = {TYPE(DEVICE_CREATE_INFO),       .pNext = &wanted.core,
                                .queueCreateInfoCount = 1,      .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = count, .ppEnabledExtensionNames = extensions};
  VkDevice device;
  CHECK(h, "opening the device", vk->CreateDevice(facts->device, &request, NULL, &device));
  vk->GetDeviceQueue(vk->device = device, family, 0, &vk->queue);
  VkCommandPoolCreateInfo pool = {TYPE(COMMAND_POOL_CREATE_INFO),
                                  .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, .queueFamilyIndex = family};
  CHECK(h, "making a command pool", vk->CreateCommandPool(device, &pool, NULL, &vk->pool));
  CHECK(h, "making a fence", vk->CreateFence(device, &(VkFenceCreateInfo){TYPE(FENCE_CREATE_INFO)}, NULL, &vk->fence));
  return 0;
}

static int vulkan_open(Handle *h, unsigned number, unsigned *devices) {
  Vulkan *vk = h->device = calloc(1, sizeof *vk);
  if (!vk || !(vk->pipelines = calloc(og_bundle.count.kernels + 1, sizeof *vk->pipelines))) return og_no_memory(h);
  TRY(open_instance(h, vk));
  VkPhysicalDevice listed[MOST_DEVICES];
  uint32_t count = MOST_DEVICES;
  CHECK(h, "listing the devices", vk->EnumeratePhysicalDevices(vk->instance, &count, listed));
  if (number >= (*devices = count)) return og_no_device(h, count);
  Facts facts = {.device = listed[number]};
  TRY(read_facts(h, vk, &facts));
  TRY(check_features(h, &facts));
  TRY(choose_target(h, vk, &facts));
  vk->GetPhysicalDeviceMemoryProperties(facts.device, &vk->memory);
  h->is_software = facts.core.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  vk->has_float64 = facts.features.core.features.shaderFloat64;
  vk->has_int64 = facts.features.core.features.shaderInt64;
  vk->subnormal_widths = subnormal_widths(&facts.floats);
  /* Lavapipe declares 128 MiB, but reaches all of a larger buffer. */
  uint64_t reach =
      facts.core.properties.vendorID == MESA ? UINT32_MAX : facts.core.properties.limits.maxStorageBufferRange;
  vk->binding_bytes = reach - reach % ALIGNMENT;
  TRY(open_device(h, vk, &facts));
  TRY(og_make_buffer(h, &vk->status, STATUS_BYTES, TO_HOST));
  h->status = memset(vk->status.mapped, 0, STATUS_BYTES);
  return 0;
}

static void vulkan_close(Handle *h) {
  Vulkan *vk = h->device;
  if (vk->device) {
    Buffer *buffers[] = {&vk->status, &vk->arena, &vk->sent, &vk->inputs, &vk->outputs, &vk->received};
    for (size_t i = 0; i < LENGTH(buffers); i++) og_free_buffer(vk, buffers[i]);
    for (uint32_t i = 0; i < og_bundle.count.kernels; i++) vk->DestroyPipeline(vk->device, vk->pipelines[i], NULL);
    for (size_t i = 0; i < LENGTH(vk->layouts); i++) {
      vk->DestroyPipelineLayout(vk->device, vk->layouts[i].pipeline, NULL);
      vk->DestroyDescriptorSetLayout(vk->device, vk->layouts[i].set, NULL);
    }
    vk->DestroyFence(vk->device, vk->fence, NULL);
    vk->DestroyCommandPool(vk->device, vk->pool, NULL);
    vk->DestroyDevice(vk->device, NULL);
  }
  if (vk->DestroyInstance) vk->DestroyInstance(vk->instance, NULL);
  free(vk->pipelines);
  free(vk);
}

/* Memory types stand in the order of choice, so the first that has all the flags is taken. */
static uint32_t memory_type(const Vulkan *vk, uint32_t allowed, VkMemoryPropertyFlags flags) {
  for (uint32_t i = 0; i < vk->memory.memoryTypeCount; i++)
    if (allowed >> i & 1 && (vk->memory.memoryTypes[i].propertyFlags & flags) == flags) return i;
  return NONE;
}

static int bind_buffer(Handle *h, Vulkan *vk, Buffer *made, uint64_t bytes, Home home) {
  VkBufferCreateInfo request = {TYPE(BUFFER_CREATE_INFO), .size = bytes};
  request.usage =
      VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  CHECK(h, "a buffer", vk->CreateBuffer(vk->device, &request, NULL, &made->buffer));
  VkMemoryRequirements needs;
  vk->GetBufferMemoryRequirements(vk->device, made->buffer, &needs);
  VkMemoryPropertyFlags flags = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  if (home == ON_DEVICE) flags = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  uint32_t type =
      home == TO_HOST ? memory_type(vk, needs.memoryTypeBits, flags | VK_MEMORY_PROPERTY_HOST_CACHED_BIT) : NONE;
  if (type == NONE) type = memory_type(vk, needs.memoryTypeBits, flags);
  if (type == NONE) return og_fail(h, OPGEN_DEVICE_ERROR, "the device has no fitting type of memory");
  VkMemoryAllocateInfo allocation = {TYPE(MEMORY_ALLOCATE_INFO), .allocationSize = needs.size, .memoryTypeIndex = type};
  CHECK(h, "a buffer", vk->AllocateMemory(vk->device, &allocation, NULL, &made->memory));
  CHECK(h, "a buffer", vk->BindBufferMemory(vk->device, made->buffer, made->memory, 0));
  void *mapped = NULL;
  if (home != ON_DEVICE) CHECK(h, "a buffer", vk->MapMemory(vk->device, made->memory, 0, VK_WHOLE_SIZE, 0, &mapped));
  made->mapped = mapped;
  made->bytes = bytes;
  return 0;
}

/* Many drivers make no buffer of 4 GiB. It ends with a spare stretch, so that an empty array can be bound there. */
int og_make_buffer(Handle *h, Buffer *made, uint64_t bytes, Home home) {
  uint64_t padded = aligned(bytes + 1);
  int error = padded > UINT32_MAX ? og_fail(h, OPGEN_UNIMPLEMENTED, "Vulkan's buffers end at 4 GiB")
                                  : bind_buffer(h, h->device, made, padded, home);
  if (error) og_free_buffer(h->device, made);
  return error ? og_blame(h, error, "%.0f bytes", (double)bytes) : 0;
}

void og_free_buffer(Vulkan *vk, Buffer *it) {
  vk->DestroyBuffer(vk->device, it->buffer, NULL);
  vk->FreeMemory(vk->device, it->memory, NULL);
  *it = (Buffer){.bytes = 0};
}

static int vulkan_allocate(Handle *h, uint64_t bytes, Memory *memory) {
  Buffer *made = calloc(1, sizeof *made);
  int error = made ? og_make_buffer(h, made, bytes, ON_DEVICE) : og_no_memory(h);
  if (error) free(made);
  else *memory = (Memory)made;
  return error;
}

static void vulkan_release(Handle *h, Memory memory) {
  og_free_buffer(h->device, (Buffer *)memory);
  free((Buffer *)memory);
}

const Launcher og_vulkan = {.kind = "vulkan",
                            .open = vulkan_open,
                            .close = vulkan_close,
                            .allocate = vulkan_allocate,
                            .release = vulkan_release,
                            .upload = og_vulkan_upload,
                            .play = og_vulkan_play,
                            .forget = og_vulkan_forget};
