-- A channel's events are a stream whose ids are their numbers. `head:` has its epoch and last number, and a
-- field `deleted:NUMBER` for each that must not be read, since an entry of a stream cannot be changed.
-- `history` has each stream's size, and their sum under ''. `history:expiry` orders the streams by
-- when their oldest event expires. `history:idle` has the heads with neither events nor subscribers, by when
-- they expire.
local ROW_OVERHEAD = 64 -- Other releases subtract it, so it cannot change.
local STREAM_OVERHEAD = 5120 -- With its head. Redis gives even one small event a block of 4 KB.
local HEAD_OVERHEAD = 512
local EXACT_STEPS, RUN = 50, 64

-- Never shortens a key's life, since channels of different ages share some.
local function keep_for(key, time)
  if call('PTTL', key) < time then call('PEXPIRE', key, time + 3600000) end
end

local function is_idle(channel)
  return call('HEXISTS', app .. 'channels', channel) == 0 and call('EXISTS', app .. 'events:' .. channel) == 0
end

local function note_if_idle(channel)
  local left = call('PTTL', app .. 'head:' .. channel)
  if left < 0 or not is_idle(channel) then return end
  call('ZADD', app .. 'history:idle', now + left, channel)
  keep_for(app .. 'history:idle', left)
end

-- Idle heads may take half of the app's size. Returns whether it ran out of steps.
-- Call it after the script's last `position`: a head made again in the same script would get the same epoch.
local function forget_heads(max_size, steps)
  local key = app .. 'history:idle'
  for _ = 1, steps do
    local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')
    if not first[1] then return false end
    if tonumber(first[2]) > now and call('ZCARD', key) * HEAD_OVERHEAD <= max_size / 2 then return false end
    call('ZREM', key, first[1])
    -- A node of an earlier release may have used it since.
    if is_idle(first[1]) then call('DEL', app .. 'head:' .. first[1]) end
  end
  return true
end

local function drop_events(channel)
  local size = call('HGET', app .. 'history', channel)
  if size then add(app .. 'history', '', -size) end
  call('HDEL', app .. 'history', channel)
  call('ZREM', app .. 'history:expiry', channel)
  call('UNLINK', app .. 'events:' .. channel)
end

-- An era is one Redis server's time as the master. The next may have started from an older copy, which
-- would give out numbers again, so it gets another epoch.
local function position(channel, keep)
  local key = app .. 'head:' .. channel
  local head = call('HMGET', key, 'epoch', 'seq', 'era')
  if head[3] ~= era then
    if not head[2] then drop_events(channel) end -- They have outlived their numbering.
    head = {string.sub(redis.sha1hex(era .. clock[1] .. clock[2]), 1, 10), head[2] or 0}
    call('HSET', key, 'epoch', head[1], 'seq', head[2], 'era', era)
  end
  keep_for(key, keep)
  return head[1], tonumber(head[2])
end

-- An event's fields: at, expires, sender, payload.
local function is_stale(event)
  return tonumber(event[2][4]) <= now or tonumber(event[2][2]) > now + SKEW
end

-- Drops a channel's oldest event, and up to `most` in all while they are stale or `excess` bytes are not freed.
local function drop_oldest(channel, most, excess)
  local key, held = app .. 'events:' .. channel, tonumber(call('HGET', app .. 'history', channel) or 0)
  if most > 1 then most = math.min(most, math.floor(65536 * call('XLEN', key) / (held + 1))) end -- They may be large.
  local events, size, kept = call('XRANGE', key, '-', '+', 'COUNT', math.max(most, 1) + 1), 0, nil
  local head = app .. 'head:' .. channel
  local has_deleted = call('HLEN', head) > 3
  for at, event in ipairs(events) do
    if at > 1 and (at > most or (size >= excess and not is_stale(event))) then
      kept = event
      break
    end
    size = size + #event[2][8] + ROW_OVERHEAD
    if has_deleted then call('HDEL', head, 'deleted:' .. string.match(event[1], '%d+')) end
  end
  if kept then
    call('XTRIM', key, 'MINID', kept[1])
    call('ZADD', app .. 'history:expiry', kept[2][4], channel)
  else
    size = held
    call('DEL', key)
    call('ZREM', app .. 'history:expiry', channel)
    note_if_idle(channel)
  end
  add(app .. 'history', channel, 0 - size)
  add(app .. 'history', '', 0 - size)
end

-- Drops what has expired, and then what expires soonest while the app is over its size. With much to drop,
-- it takes a run of a channel's events in each step. Returns whether it ran out of steps.
local function trim_history(max_size, steps)
  for step = 1, steps do
    local first = call('ZRANGE', app .. 'history:expiry', 0, 0, 'WITHSCORES')
    if not first[1] then return false end
    local heads = math.min(call('ZCARD', app .. 'history:idle') * HEAD_OVERHEAD, max_size / 2)
    local excess = (call('HGET', app .. 'history', '') or 0) + heads - max_size
    if excess <= 0 and tonumber(first[2]) > now then return false end
    drop_oldest(first[1], step > EXACT_STEPS and RUN or 1, excess)
  end
  return true
end

-- An event's time cannot be rewritten, so those from a clock that was ahead go. Returns as `trim_history` does.
local function drop_future_events(steps)
  for _ = 1, steps do
    local channel = call('ZRANGE', app .. 'history:expiry', -1, -1)[1]
    local oldest = channel and call('XRANGE', app .. 'events:' .. channel, '-', '+', 'COUNT', 1)[1]
    if not oldest or not is_stale(oldest) then return false end
    drop_oldest(channel, RUN, 0)
  end
  return true
end

-- Returns the bytes that it added, and the event's epoch and number.
local function append(channel, sender, payload, count, age)
  local key, size = app .. 'events:' .. channel, #payload + ROW_OVERHEAD
  local epoch = position(channel, WEEK + age)
  local seq = call('HINCRBY', app .. 'head:' .. channel, 'seq', 1)
  call('XADD', key, seq, 'at', now, 'expires', now + age, 'sender', sender, 'payload', payload)
  call('ZREM', app .. 'history:idle', channel) -- Not first: a full Redis refuses only a script's first write.
  -- Every release gives back all of a channel's size with its last event.
  if call('ZADD', app .. 'history:expiry', 'NX', now + age, channel) == 1 then size = size + STREAM_OVERHEAD + 4 * #channel end
  add(app .. 'history', channel, size)
  add(app .. 'history', '', size)
  -- Twice the count is held, which gives a replay time to read what it was promised.
  local surplus = call('XLEN', key) - 2 * count - 16
  if surplus > 0 then drop_oldest(channel, math.min(surplus, 16), math.huge) end
  for _, each in ipairs({key, app .. 'history', app .. 'history:expiry'}) do keep_for(each, WEEK + age) end
  tell(channel, {'numbered/1', epoch, seq, sender, payload})
  return size, epoch, seq
end

-- The epoch, the first number that can be recovered, and the last number.
local function window(channel, count, age)
  local epoch, head = position(channel, age)
  local key = app .. 'events:' .. channel
  local first, last = head + 1 - math.min(count, call('XLEN', key)), head + 1
  while first < last do
    local middle = math.floor((first + last) / 2)
    local at = tonumber(call('XRANGE', key, middle, middle)[1][2][2])
    if at + age > now and at <= now + SKEW then last = middle else first = middle + 1 end
  end
  note_if_idle(channel)
  return {epoch, first, head}
end
