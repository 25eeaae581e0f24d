-- Who is where. Each node registers its entries in `node:NAME`, so that all of them can be removed
-- when it dies. An entry is 'o' .. channel with a count of sockets, 'm' .. channel .. '\n' .. user,
-- or 'u' .. user. `channels`, `holders`, `users` and `members:` are the sums over all nodes.
--
-- A sum is announced only when it leaves or reaches 0. The webhooks for that are returned to the calling
-- node alone, so each is sent once. A leave's webhook waits in `due`, where a return cancels it.
local node, leave_delay, counting = ARGV[3], tonumber(ARGV[4]), ARGV[5] == '1'
local hooking, quiet = leave_delay >= 0, false
local hooks, delayed = {}, {}

local function hook(...)
  if hooking and not quiet then table.insert(hooks, {...}) end
end

local function appear(entry, ...)
  if call('ZREM', app .. 'due', entry) == 0 then hook(...) end
end

local function vanish(entry)
  if hooking and not quiet and call('ZADD', app .. 'due', 'NX', now + leave_delay, entry) == 1 then
    table.insert(delayed, {entry, now + leave_delay})
  end
end

local function split(entry)
  return string.match(entry, '^(.)([^\n]*)\n?(.*)$')
end

local function is_presence(channel)
  return string.sub(channel, 1, 9) == 'presence-'
end

-- Returns the count if it was sent. On a large channel that is at most every five seconds.
local function send_count(channel, joined_on)
  if quiet or not counting or is_presence(channel) then return end
  local count, throttle = tonumber(call('HGET', app .. 'channels', channel) or 0), app .. 'quiet:' .. channel
  if count > 100 and not first_in(throttle, 5000) then
    call('ZADD', app .. 'due', 'NX', now + call('PTTL', throttle) + 1, 'q' .. channel)
    return
  end
  call('ZREM', app .. 'due', 'q' .. channel)
  tell(channel, {'count/1', count, joined_on})
  hook('subscription_count', channel, count)
  return count
end

-- Sets a node's count of an entry. Returns whether that changed anything.
local function hold(holder, entry, count, info)
  local key = app .. 'node:' .. holder
  local change = count - (call('HGET', key, entry) or 0)
  if change == 0 then return false end
  add(key, entry, change)
  local kind, name, user = split(entry)
  local sums = ({o = 'channels', m = 'holders', u = 'users'})[kind]
  if not sums then return false end -- An entry of a later release's node, which we are reaping.
  local sum = add(app .. sums, kind == 'm' and entry or name, change)
  if sum ~= 0 and sum ~= change then return true end
  if kind == 'u' then
    tell('', {'user/1', name, sum > 0})
  elseif kind == 'o' then
    if is_presence(name) then add(app .. 'totals', 'presence_channels', sum > 0 and 1 or -1) end
    if sum > 0 then appear(entry, 'channel_occupied', name) else vanish(entry) end
    if sum == 0 then note_if_idle(name) end
  elseif sum > 0 then
    call('HSET', app .. 'members:' .. name, user, info)
    tell(name, {'added/1', user, info})
    appear(entry, 'member_added', name, user)
  else
    call('HDEL', app .. 'members:' .. name, user)
    tell(name, {'removed/1', user})
    vanish(entry)
  end
  return true
end

local function release(holder, entry, count)
  local kind, channel = split(entry)
  if hold(holder, entry, count) and kind == 'o' then send_count(channel, '') end
end

local function take_due()
  for _, entry in ipairs(call('ZRANGEBYSCORE', app .. 'due', '-inf', now, 'LIMIT', 0, 500)) do
    call('ZREM', app .. 'due', entry)
    local kind, channel, user = split(entry)
    if kind == 'q' then send_count(channel, '')
    elseif kind == 'm' then hook('member_removed', channel, user)
    elseif kind == 'o' then hook('channel_vacated', channel) end
  end
end
