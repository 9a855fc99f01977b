<?xml version="1.0" encoding="utf-8"?>
<module name="OngpuTrain" type="runtime">
  <tag name="inputs">
    <tag name="dataset_url" type="resource">
      <template>
        <tag name="label" value="Images to learn from" />
        <tag name="accepted_type" value="dataset" />
        <tag name="prohibit_upload" value="true" type="boolean" />
      </template>
    </tag>
    <tag name="class_tag" value="class" type="string">
      <template>
        <tag name="label" value="The tag that names each image's class" />
      </template>
    </tag>
    <tag name="epochs" value="20" type="number">
      <template>
        <tag name="label" value="Epochs" />
      </template>
    </tag>
    <tag name="mex_url" type="system-input" />
    <tag name="bisque_token" type="system-input" />
  </tag>
  <tag name="outputs">
    <tag name="Model" type="file">
      <template>
        <tag name="label" value="The trained model" />
      </template>
    </tag>
    <tag name="Summary">
      <template>
        <tag name="label" value="Summary" />
      </template>
    </tag>
  </tag>
  <tag name="module_options">
    <tag name="version" value="1" />
  </tag>
  <tag name="display_options">
    <tag name="group" value="Classification" />
  </tag>
  <tag name="title" type="string" value="Train a classifier on a GPU" />
  <tag name="description" type="string" value="Trains on a dataset's tagged images, on whichever of the lab's GPUs is free." />
</module>
